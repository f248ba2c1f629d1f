"""Wiring the lower layers into an application. Import its names from `relayer_sagas`."""
