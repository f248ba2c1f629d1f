"""Sagas, built on the pipeline's dispatcher protocol. Import the public names from `relayer_sagas`."""
