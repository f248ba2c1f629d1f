"""A payout run: an approval, a child for each transfer, and a cancel in the middle.

python -m examples.payouts [URL]
"""
