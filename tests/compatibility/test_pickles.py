import pickle
from base64 import b64decode

from relayer_sagas import Action, Envelope, HookFailure, MessageError, Outcome, SagaDocument, SagaStatus

# The list below, as the first release pickled it.
PICKLED = """
gASVjAIAAAAAAABdlCiMFnJlbGF5ZXJfc2FnYXMuZW52ZWxvcGWUjAhFbnZlbG9wZZSTlCmBlH2UKIwCaWSUjAExlIwEdHlwZZSMBG5vdGWUjARib2R5
lEMCe32UjAd2ZXJzaW9ulEsBjAZzb3VyY2WUjAdyZWxheWVylIwOY29ycmVsYXRpb25faWSUTowMY2F1c2F0aW9uX2lklE6MBnRlbmFudJROjAdoZWFk
ZXJzlGgBjAhfSGVhZGVyc5STlH2UjAFhlIwBYpRzhZRSlHVijBZyZWxheWVyX3NhZ2FzLm91dGNvbWVzlIwHT3V0Y29tZZSTlIwEbGF0ZZSFlFKUaBqM
BkFjdGlvbpSTlIwFcmV0cnmUhZRSlIwTcmVsYXllcl9zYWdhcy5ob29rc5SMC0hvb2tGYWlsdXJllJOUjAhjb21wbGV0ZZSFlFKUjBRyZWxheWVyX3Nh
Z2FzLmVycm9yc5SMDE1lc3NhZ2VFcnJvcpSTlIwCbm+UhZRSlIwZcmVsYXllcl9zYWdhcy5zYWdhcy5zdGF0ZZSMClNhZ2FTdGF0dXOUk5SMBmFjdGl2
ZZSFlFKUjCB0ZXN0cy5jb21wYXRpYmlsaXR5LnRlc3RfcGlja2xlc5SMBENhcnSUk5QpgZR9lCiMCF9fZGljdF9flH2UjAVpdGVtc5RLAnOMEl9fcHlk
YW50aWNfZXh0cmFfX5ROjBdfX3B5ZGFudGljX2ZpZWxkc19zZXRfX5SPlChoPpCMFF9fcHlkYW50aWNfcHJpdmF0ZV9flH2UjAlfc3RhbmRpbmeUaDGM
CFN0YW5kaW5nlJOUKYGUfZQoaAxLAIwGc3RhdHVzlGg2jAp1cGRhdGVkX2F0lE51YnN1YmUu
"""


class Cart(SagaDocument, name="cart"):
    items: int = 0


def test_what_the_first_release_pickled_still_loads():
    envelope, outcome, action, policy, error, status, cart = pickle.loads(b64decode(PICKLED))
    assert envelope == Envelope("1", "note", b"{}", headers={"a": "b"})
    assert (outcome, action, policy, status) == (Outcome.LATE, Action.RETRY, HookFailure.COMPLETE, SagaStatus.ACTIVE)
    assert (type(error), cart, cart.saga_version) == (MessageError, Cart(items=2), 0)
