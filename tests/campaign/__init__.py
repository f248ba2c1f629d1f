"""The fault campaign: a bank of transfer sagas, the faults thrown at it, and an independent checker."""
