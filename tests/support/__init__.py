"""Servers, proxies and processes that tests start for themselves."""
