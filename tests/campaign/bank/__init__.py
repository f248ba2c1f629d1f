"""A bank of transfer sagas, in only what the first release had, so that its workers can run it too."""
