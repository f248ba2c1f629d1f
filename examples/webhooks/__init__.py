"""Payment webhooks, each applied once however often the provider sends it. It needs the `dev` extra.

Watch it:  python -m examples.webhooks
Serve it:  WEBHOOKS_SECRET=... uvicorn --factory examples.webhooks.web:from_environment
"""
