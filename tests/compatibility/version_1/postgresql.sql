CREATE TABLE public.relayer_dead_letters (
    seq bigint NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    body bytea NOT NULL,
    version integer NOT NULL,
    source text NOT NULL,
    correlation_id text,
    causation_id text,
    tenant text,
    headers text,
    key text,
    subject text COLLATE pg_catalog."C",
    line text COLLATE pg_catalog."C",
    timeout text,
    undo text,
    created_at timestamp with time zone NOT NULL,
    failed_at timestamp with time zone NOT NULL,
    attempts integer NOT NULL,
    error_type text NOT NULL COLLATE pg_catalog."C",
    error text NOT NULL
);
CREATE TABLE public.relayer_documents (
    name text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    body bytea NOT NULL,
    body_version integer NOT NULL,
    saga_version bigint NOT NULL,
    saga_status character varying(16) NOT NULL,
    saga_updated_at timestamp with time zone NOT NULL,
    saga_last_delivery character varying(64)
);
CREATE TABLE public.relayer_history (
    seq bigint NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    body bytea NOT NULL,
    version integer NOT NULL,
    source text NOT NULL,
    correlation_id text,
    causation_id text,
    tenant text,
    headers text,
    subject text NOT NULL COLLATE pg_catalog."C",
    role text NOT NULL,
    outcome text NOT NULL,
    status text NOT NULL,
    reason text,
    sent text NOT NULL,
    recorded_at timestamp with time zone NOT NULL
);
CREATE SEQUENCE public.relayer_history_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.relayer_history_seq_seq OWNED BY public.relayer_history.seq;
CREATE TABLE public.relayer_inbox (
    message_id text NOT NULL COLLATE pg_catalog."C",
    scope text NOT NULL COLLATE pg_catalog."C",
    consumer text NOT NULL COLLATE pg_catalog."C",
    received_at timestamp with time zone NOT NULL,
    pending bigint
);
CREATE TABLE public.relayer_outbox (
    seq bigint NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    body bytea NOT NULL,
    version integer NOT NULL,
    source text NOT NULL,
    correlation_id text,
    causation_id text,
    tenant text,
    headers text,
    key text,
    subject text COLLATE pg_catalog."C",
    line text COLLATE pg_catalog."C",
    timeout text,
    undo text,
    created_at timestamp with time zone NOT NULL,
    due_at timestamp with time zone,
    attempts integer DEFAULT 0 NOT NULL,
    last_error text,
    held_since timestamp with time zone,
    claim bigint,
    claimed_until timestamp with time zone,
    starts integer
)
WITH (fillfactor='70', autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE SEQUENCE public.relayer_outbox_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.relayer_outbox_seq_seq OWNED BY public.relayer_outbox.seq;
CREATE TABLE public.relayer_schema (
    version integer NOT NULL,
    compatible_from integer NOT NULL
);
CREATE TABLE public.relayer_timeouts (
    subject text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.trips (
    tenant_id character varying(255) NOT NULL,
    id integer NOT NULL,
    log character varying NOT NULL,
    saga_version bigint DEFAULT 1 NOT NULL,
    saga_status character varying(16) DEFAULT 'active'::character varying NOT NULL,
    saga_updated_at timestamp with time zone DEFAULT now() NOT NULL,
    saga_last_delivery character varying(64)
);
ALTER TABLE ONLY public.relayer_history ALTER COLUMN seq SET DEFAULT nextval('public.relayer_history_seq_seq'::regclass);
ALTER TABLE ONLY public.relayer_outbox ALTER COLUMN seq SET DEFAULT nextval('public.relayer_outbox_seq_seq'::regclass);
INSERT INTO public.relayer_dead_letters VALUES (22, 'mail', '01a2af51-a67b-776f-b197-83a6e8cb0ec6', 'mail.send', '\x7b2274657874223a2264656164227d', 1, 'relayer', NULL, NULL, 'acme', NULL, NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 1, 'Broken', 'Broken: 2d758a55932cd070dcf70592e1290e75

Traceback (most recent call last):
  File "relayer_sagas/pipeline.py", line 67, in _attempt
    dispatch(current)
  File "relayer_sagas/dispatch.py", line 23, in dispatch
    _through_middleware(delivery, 0)
  File "relayer_sagas/dispatch.py", line 66, in _through_middleware
    dispatcher.dispatch(delivery)
  File "relayer_sagas/handlers.py", line 22, in dispatch
    delivery.call(self.function, delivery.message)
  File "relayer_sagas/delivery.py", line 91, in call
    return self.consumer.runtime.call(function, *args, self.context, limit=self.transaction)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/runtime.py", line 47, in call
    result = function(*args)
             ^^^^^^^^^^^^^^^
  File "tests/compatibility/version_1/travel.py", line 105, in send_mail
    raise Broken(ctx.idempotency_key) if command.text == "dead" else TimeoutError()
tests.compatibility.version_1.travel.Broken: 2d758a55932cd070dcf70592e1290e75
');
INSERT INTO public.relayer_dead_letters VALUES (20, 'shopping', '01a2af51-a608-70fb-ac38-a244bf5334a9', 'baskets.added', '\x7b226261736b6574223a22616461222c226974656d223a2270656172227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'ada', 'basket	acme	ada', '751a6511b632f004a32f04b28067c145', NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 1, 'Broken', 'Broken: pear

Traceback (most recent call last):
  File "relayer_sagas/pipeline.py", line 67, in _attempt
    dispatch(current)
  File "relayer_sagas/dispatch.py", line 23, in dispatch
    _through_middleware(delivery, 0)
  File "relayer_sagas/dispatch.py", line 66, in _through_middleware
    dispatcher.dispatch(delivery)
  File "relayer_sagas/sagas/dispatcher.py", line 50, in dispatch
    self._transition(visit, loaded)
  File "relayer_sagas/sagas/dispatcher.py", line 148, in _transition
    delivery.call(self.saga.transition, loaded.state, delivery.message)
  File "relayer_sagas/delivery.py", line 91, in call
    return self.consumer.runtime.call(function, *args, self.context, limit=self.transaction)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/runtime.py", line 47, in call
    result = function(*args)
             ^^^^^^^^^^^^^^^
  File "tests/compatibility/version_1/travel.py", line 98, in transition
    raise Broken(message.item)
tests.compatibility.version_1.travel.Broken: pear
');
INSERT INTO public.relayer_dead_letters VALUES (32, 'travel', '01a2af51-c0fa-7581-abed-23457207d15b', 'trips.booked', '\x7b2274726970223a332c2270617274223a22626f6174227d', 1, 'relayer', NULL, '3-boat', 'acme', NULL, '3', 'trips	acme	3', NULL, NULL, '{"reason": "cancelled", "entry": 9, "was_applied": true}', '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 1, 'Broken', 'Broken: boat

Traceback (most recent call last):
  File "relayer_sagas/pipeline.py", line 67, in _attempt
    dispatch(current)
  File "relayer_sagas/dispatch.py", line 23, in dispatch
    _through_middleware(delivery, 0)
  File "relayer_sagas/dispatch.py", line 66, in _through_middleware
    dispatcher.dispatch(delivery)
  File "relayer_sagas/sagas/dispatcher.py", line 41, in dispatch
    return self.compensator.undo(delivery, self.saga)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/sagas/compensation.py", line 104, in undo
    delivery.call(saga.compensate, loaded.state, delivery.message)
  File "relayer_sagas/delivery.py", line 91, in call
    return self.consumer.runtime.call(function, *args, self.context, limit=self.transaction)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/runtime.py", line 47, in call
    result = function(*args)
             ^^^^^^^^^^^^^^^
  File "tests/compatibility/version_1/travel.py", line 79, in compensate
    raise Broken(message.part)
tests.compatibility.version_1.travel.Broken: boat
');
INSERT INTO public.relayer_documents VALUES ('basket', 'acme', 'ada', '\x7b226974656d73223a5b226170706c65225d7d', 1, 1, 'active', '2025-01-01 00:00:00+00', '5d235f5e79e2a4668fe6b621e6d1aade');
INSERT INTO public.relayer_history VALUES (1, 'shopping', '01a2af51-a5b9-767f-a71a-7e47233ced78', 'baskets.added', '\x7b226261736b6574223a22616461222c226974656d223a226170706c65227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'basket	acme	ada', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (2, 'travel', '1-flight', 'trips.booked', '\x7b2274726970223a312c2270617274223a22666c69676874227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	1', 'message', 'applied', 'active', NULL, '[["01a2af51-ac2a-7510-a21e-46b65a0a988f", "trips.ended"]]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (3, 'travel', '1-hotel', 'trips.booked', '\x7b2274726970223a312c2270617274223a22686f74656c227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	1', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (4, 'travel', '1-car', 'trips.booked', '\x7b2274726970223a312c2270617274223a22636172227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	1', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (5, 'travel', '2-flight', 'trips.booked', '\x7b2274726970223a322c2270617274223a22666c69676874227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	2', 'message', 'applied', 'active', NULL, '[["01a2af51-b1ed-7251-a6fa-8eec4d1b0346", "trips.ended"]]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (6, 'travel', '2-hotel', 'trips.booked', '\x7b2274726970223a322c2270617274223a22686f74656c227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	2', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (7, 'travel', '2-car', 'trips.booked', '\x7b2274726970223a322c2270617274223a22636172227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	2', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (8, 'travel', '3-flight', 'trips.booked', '\x7b2274726970223a332c2270617274223a22666c69676874227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	3', 'message', 'applied', 'active', NULL, '[["01a2af51-b4a7-77ba-8e47-42875f91b99b", "trips.ended"]]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (9, 'travel', '3-boat', 'trips.booked', '\x7b2274726970223a332c2270617274223a22626f6174227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	3', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (10, 'travel', '3-car', 'trips.booked', '\x7b2274726970223a332c2270617274223a22636172227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	3', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (11, 'travel', '4-flight', 'trips.booked', '\x7b2274726970223a342c2270617274223a22666c69676874227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	4', 'message', 'applied', 'active', NULL, '[["01a2af51-b8c0-73dc-8f8a-efa6d77fe43d", "trips.ended"]]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (12, 'travel', '4-hotel', 'trips.booked', '\x7b2274726970223a342c2270617274223a22686f74656c227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	4', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (13, 'travel', '4-car', 'trips.booked', '\x7b2274726970223a342c2270617274223a22636172227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	4', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (14, 'travel', '5-flight', 'trips.booked', '\x7b2274726970223a352c2270617274223a22666c69676874227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	5', 'message', 'applied', 'active', NULL, '[["01a2af51-bb50-7070-9fcb-b9128c4641ad", "trips.ended"]]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (15, 'travel', '5-hotel', 'trips.booked', '\x7b2274726970223a352c2270617274223a22686f74656c227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	5', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (16, 'travel', '5-car', 'trips.booked', '\x7b2274726970223a352c2270617274223a22636172227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	5', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (17, 'travel', '01a2af51-a50f-774a-a5a6-bd1b7369c4f2', 'trips.ended', '\x7b2274726970223a332c22686f77223a2263616e63656c6c6564227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	3', 'message', 'applied', 'compensating', 'cancelled', '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (18, 'travel', '01a2af51-a547-74a2-8021-53aff347bbc4', 'trips.ended', '\x7b2274726970223a352c22686f77223a22636f6e6669726d6564227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'trips	acme	5', 'message', 'applied', 'completed', NULL, '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (19, 'travel', '01a2af51-be8f-7161-9b4b-61b7732beaf0', 'trips.ended', '\x7b2274726970223a332c22686f77223a2263616e63656c6c6564227d', 1, 'relayer', NULL, '01a2af51-a50f-774a-a5a6-bd1b7369c4f2', 'acme', NULL, 'trips	acme	3', 'compensation', 'applied', 'compensating', 'cancelled', '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_history VALUES (20, 'travel', '01a2af51-c072-711f-85a8-826906890720', 'trips.booked', '\x7b2274726970223a332c2270617274223a22636172227d', 1, 'relayer', NULL, '3-car', 'acme', NULL, 'trips	acme	3', 'compensation', 'applied', 'compensating', 'cancelled', '[]', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a5b9-767f-a71a-7e47233ced78', '9554b8beb402bc41530782224e7b3a9b', 'shopping', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a67b-776f-b197-83a6e8cb0ec6', 'cb85286db4d7f3308aa6ff110b841b73', 'mail', '2025-01-01 00:00:00+00', 22);
INSERT INTO public.relayer_inbox VALUES ('1-flight', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a608-70fb-ac38-a244bf5334a9', '9554b8beb402bc41530782224e7b3a9b', 'shopping', '2025-01-01 00:00:00+00', 20);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a696-7752-8c93-ff4cb8bebbce', 'cb85286db4d7f3308aa6ff110b841b73', 'mail', '2025-01-01 00:00:00+00', 23);
INSERT INTO public.relayer_inbox VALUES ('1-hotel', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('1-car', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('2-flight', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('2-hotel', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('2-car', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('3-flight', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('3-boat', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('3-car', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('4-flight', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('4-hotel', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('4-car', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('5-flight', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('5-hotel', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('5-car', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a50f-774a-a5a6-bd1b7369c4f2', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a547-74a2-8021-53aff347bbc4', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-a578-7064-aab3-cffa696b6e8e', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', 18);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-be8f-7161-9b4b-61b7732beaf0', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2af51-c072-711f-85a8-826906890720', '52543b90a1a6348716d6d20ba8ecc754', 'travel', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_outbox VALUES (24, 'mail', '01a2af51-a6c9-778a-b504-df9653edc824', 'mail.send', '\x7b2274657874223a227363686564756c6564227d', 1, 'relayer', NULL, NULL, 'acme', '{"greeting": "gr\u00fc\u00df dich"}', NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-31 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (25, 'travel', '01a2af51-ac2a-7510-a21e-46b65a0a988f', 'trips.ended', '\x7b2274726970223a312c22686f77223a2265787069726564227d', 1, 'relayer', '1', '1-flight', 'acme', NULL, '1', 'trips	acme	1', NULL, 'expiry', NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:15:00+00', 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (23, 'mail', '01a2af51-a696-7752-8c93-ff4cb8bebbce', 'mail.send', '\x7b2274657874223a2272657472696564227d', 1, 'relayer', NULL, NULL, 'acme', NULL, NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:00.1+00', 1, 'TimeoutError', NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (21, 'shopping', '01a2af51-a645-75e5-99ce-8abe81339848', 'baskets.added', '\x7b226261736b6574223a22616461222c226974656d223a22706c756d227d', 1, 'relayer', NULL, NULL, 'acme', NULL, 'ada', 'basket	acme	ada', '751a6511b632f004a32f04b28067c145', NULL, NULL, '2025-01-01 00:00:00+00', NULL, 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (26, 'travel', '01a2af51-b1ed-7251-a6fa-8eec4d1b0346', 'trips.ended', '\x7b2274726970223a322c22686f77223a2265787069726564227d', 1, 'relayer', '2', '2-flight', 'acme', NULL, '2', 'trips	acme	2', NULL, 'expiry', NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:15:00+00', 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (18, 'travel', '01a2af51-a578-7064-aab3-cffa696b6e8e', 'trips.booked', '\x7b2274726970223a362c2270617274223a22686f74656c227d', 1, 'relayer', NULL, NULL, 'acme', NULL, '6', 'trips	acme	6', NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:01+00', 0, NULL, '2025-01-01 00:00:00+00', NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (33, 'travel', '01a2af51-c1bb-724f-b5fc-ef7d7256919a', 'trips.ended', '\x7b2274726970223a322c22686f77223a22636f6e6669726d6564227d', 1, 'relayer', NULL, NULL, 'acme', NULL, '2', 'trips	acme	2', NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (34, 'travel', '01a2af51-c246-70e3-a9ab-8e8a18933c8a', 'trips.booked', '\x7b2274726970223a342c2270617274223a22636172227d', 1, 'relayer', NULL, '4-car', 'acme', NULL, '4', 'trips	acme	4', NULL, NULL, '{"reason": "fraud", "entry": 13, "was_applied": true}', '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_schema VALUES (1, 1);
INSERT INTO public.relayer_timeouts VALUES ('trips	acme	1', 'expiry', '01a2af51-ac2a-7510-a21e-46b65a0a988f');
INSERT INTO public.relayer_timeouts VALUES ('trips	acme	2', 'expiry', '01a2af51-b1ed-7251-a6fa-8eec4d1b0346');
INSERT INTO public.trips VALUES ('acme', 1, '+flight +hotel +car ', 3, 'active', '2025-01-01 00:00:00+00', 'e9616cc5d302b1227c573dfbd729db55');
INSERT INTO public.trips VALUES ('acme', 2, '+flight +hotel +car ', 3, 'active', '2025-01-01 00:00:00+00', 'e6b331d404f6fa4b7de0f4936627a4ad');
INSERT INTO public.trips VALUES ('acme', 5, '+flight +hotel +car ', 4, 'completed', '2025-01-01 00:00:00+00', '6962e772d0277ac39546fc742760974b');
INSERT INTO public.trips VALUES ('acme', 3, '+flight +boat +car -car ', 6, 'compensating', '2025-01-01 00:00:00+00', '452af9930fdbac5fd230268f18ff7a6f');
INSERT INTO public.trips VALUES ('acme', 4, '+flight +hotel +car ', 4, 'compensating', '2025-01-01 00:00:00+00', '608bde631ed48abd26eba71b68b9be32');
SELECT pg_catalog.setval('public.relayer_history_seq_seq', 20, true);
SELECT pg_catalog.setval('public.relayer_outbox_seq_seq', 34, true);
ALTER TABLE ONLY public.relayer_dead_letters
    ADD CONSTRAINT relayer_dead_letters_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.relayer_documents
    ADD CONSTRAINT relayer_documents_pkey PRIMARY KEY (name, tenant, key);
ALTER TABLE ONLY public.relayer_history
    ADD CONSTRAINT relayer_history_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.relayer_inbox
    ADD CONSTRAINT relayer_inbox_pkey PRIMARY KEY (message_id, scope);
ALTER TABLE ONLY public.relayer_outbox
    ADD CONSTRAINT relayer_outbox_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.relayer_schema
    ADD CONSTRAINT relayer_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.relayer_timeouts
    ADD CONSTRAINT relayer_timeouts_pkey PRIMARY KEY (subject, name);
ALTER TABLE ONLY public.trips
    ADD CONSTRAINT trips_pkey PRIMARY KEY (tenant_id, id);
CREATE INDEX relayer_dead_letters_cause ON public.relayer_dead_letters USING btree (consumer, type, error_type);
CREATE INDEX relayer_dead_letters_line ON public.relayer_dead_letters USING btree (line, seq) WHERE (line IS NOT NULL);
CREATE INDEX relayer_dead_letters_subject ON public.relayer_dead_letters USING btree (subject) WHERE (subject IS NOT NULL);
CREATE INDEX relayer_history_subject ON public.relayer_history USING btree (subject, seq);
CREATE INDEX relayer_inbox_age ON public.relayer_inbox USING btree (received_at) WHERE (pending IS NULL);
CREATE INDEX relayer_outbox_due ON public.relayer_outbox USING btree (consumer, due_at, seq) WHERE (due_at IS NOT NULL);
CREATE INDEX relayer_outbox_held ON public.relayer_outbox USING btree (subject) WHERE (held_since IS NOT NULL);
CREATE INDEX relayer_outbox_line ON public.relayer_outbox USING btree (line, seq) WHERE (line IS NOT NULL);
CREATE INDEX relayer_outbox_timeout ON public.relayer_outbox USING btree (subject) WHERE (timeout IS NOT NULL);
