"""A trip of three bookings as a flow, behind a route that awaits its outcome. It needs the `dev` extra.

Watch it:  python -m examples.booking
Serve it:  uvicorn --factory examples.booking.web:create_api
"""
