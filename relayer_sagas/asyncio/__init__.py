"""The asyncio API. Import its names from `relayer_sagas`."""
