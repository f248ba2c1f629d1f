CREATE TABLE public.relayer_children (
    id text NOT NULL COLLATE pg_catalog."C",
    parent text NOT NULL COLLATE pg_catalog."C",
    child text NOT NULL COLLATE pg_catalog."C",
    is_required boolean NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    tenant text,
    key text NOT NULL,
    status text,
    reason text
);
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
    error text NOT NULL,
    step text,
    sender text COLLATE pg_catalog."C",
    link text,
    priority integer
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
    saga_last_delivery character varying(64),
    saga_step character varying(100)
);
CREATE TABLE public.relayer_forms (
    id text NOT NULL COLLATE pg_catalog."C",
    result text,
    expires_at timestamp with time zone NOT NULL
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
    recorded_at timestamp with time zone NOT NULL,
    step text,
    sender text COLLATE pg_catalog."C"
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
    starts integer,
    step text,
    sender text COLLATE pg_catalog."C",
    link text,
    priority integer,
    lane text COLLATE pg_catalog."C",
    ready_at timestamp with time zone,
    is_running boolean,
    deferred_since timestamp with time zone
)
WITH (fillfactor='70', autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE SEQUENCE public.relayer_outbox_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.relayer_outbox_seq_seq OWNED BY public.relayer_outbox.seq;
CREATE TABLE public.relayer_pauses (
    name text NOT NULL COLLATE pg_catalog."C",
    paused_at timestamp with time zone NOT NULL
);
CREATE TABLE public.relayer_progress (
    subject text NOT NULL COLLATE pg_catalog."C",
    children integer NOT NULL,
    consumer text COLLATE pg_catalog."C",
    tenant text,
    rejection text,
    "position" text
);
CREATE TABLE public.relayer_schedules (
    name text NOT NULL COLLATE pg_catalog."C",
    rule text NOT NULL,
    since timestamp with time zone NOT NULL,
    served_at timestamp with time zone NOT NULL,
    last_tick timestamp with time zone,
    next_tick timestamp with time zone,
    error text
);
CREATE TABLE public.relayer_schema (
    version integer NOT NULL,
    compatible_from integer NOT NULL
);
CREATE TABLE public.relayer_starts (
    name text NOT NULL COLLATE pg_catalog."C",
    number bigint NOT NULL,
    expires_at timestamp with time zone NOT NULL
);
CREATE TABLE public.relayer_timeouts (
    subject text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.relayer_waiters (
    subject text NOT NULL COLLATE pg_catalog."C",
    channel text NOT NULL COLLATE pg_catalog."C",
    expires_at timestamp with time zone NOT NULL
);
CREATE TABLE public.tours (
    id integer NOT NULL,
    log character varying(200) NOT NULL,
    saga_step character varying(100),
    saga_version bigint DEFAULT 1 NOT NULL,
    saga_status character varying(16) DEFAULT 'active'::character varying NOT NULL,
    saga_updated_at timestamp with time zone DEFAULT now() NOT NULL,
    saga_last_delivery character varying(64)
);
ALTER TABLE ONLY public.relayer_history ALTER COLUMN seq SET DEFAULT nextval('public.relayer_history_seq_seq'::regclass);
ALTER TABLE ONLY public.relayer_outbox ALTER COLUMN seq SET DEFAULT nextval('public.relayer_outbox_seq_seq'::regclass);
INSERT INTO public.relayer_children VALUES ('01a2c451-caaf-75c6-a5ae-893c602e338d', 'tours		4', 'stop		Köln 4', true, 'tours', NULL, '4', NULL, NULL);
INSERT INTO public.relayer_children VALUES ('01a2c451-cb8f-77cc-b337-59c7f6a11154', 'tours		5', 'stop		Köln 5', true, 'tours', NULL, '5', NULL, NULL);
INSERT INTO public.relayer_children VALUES ('01a2c451-cc2b-7446-8d53-bac745d94064', 'tours		6', 'stop		Köln 6', true, 'tours', NULL, '6', 'completed', NULL);
INSERT INTO public.relayer_children VALUES ('01a2c451-c9cd-72ab-9793-b5d48481443d', 'tours		3', 'stop		Köln 3', true, 'tours', NULL, '3', 'rejected', 'Its parent was rejected: strike');
INSERT INTO public.relayer_dead_letters VALUES (33, 'tours', '01a2c451-cfcc-75c0-8344-59e291a42829', 'undo:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '3', '01a2c451-c471-7099-931d-a9415fbc7235', NULL, NULL, '3', 'tours		3', NULL, NULL, '{"reason": "strike", "entry": 4, "was_applied": true}', '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 1, 'Broken', 'Broken: da8aa92f15f7a6298b7e18d409aa7692

Traceback (most recent call last):
  File "relayer_sagas/delivery/attempt.py", line 45, in run
    committed = self._take_steps()
                ^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/delivery/attempt.py", line 68, in _take_steps
    committed = scope(partial(self._deliver, row, scope, end_turn))
                ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/delivery/attempt.py", line 82, in _deliver
    dispatch(consumer, delivery)
  File "relayer_sagas/delivery/dispatch.py", line 25, in dispatch
    _through_middleware(consumer, delivery, 0)
  File "relayer_sagas/delivery/dispatch.py", line 66, in _through_middleware
    dispatcher.dispatch(delivery)
  File "relayer_sagas/flows/dispatcher.py", line 67, in dispatch
    self._undo(call, step)
  File "relayer_sagas/flows/dispatcher.py", line 246, in _undo
    has_run, loaded = self._call_outside(call, SagaStatus.COMPENSATING, method)
                      ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/flows/dispatcher.py", line 291, in _call_outside
    delivery.call(method, copy.state, *arguments)
  File "relayer_sagas/delivery/delivery.py", line 95, in call
    return self.runtime.call(function, *args, self.context, limit=self.unit.deadline)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "relayer_sagas/base/runtime.py", line 47, in call
    result = function(*args)
             ^^^^^^^^^^^^^^^
  File "tests/compatibility/version_2/tours.py", line 80, in cancel_coach
    raise Broken(ctx.step_key)
tests.compatibility.version_2.tours.Broken: da8aa92f15f7a6298b7e18d409aa7692
', NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_documents VALUES ('stop', '', 'Köln 4', '\x0072656c617965723a383338346339326567414141414142724e453549654a5a776b71336667746a755474784670726f73384f3339786c4b395256524350725a3579624c6f34634e714f765938743141747849584778343844714b586e334773327244656d6d4b49574d6d7969584c4764354a34435678716854347243456b6f49636b46627356513d', 1, 1, 'active', '2025-01-01 00:00:00+00', 'f3dc94cfe16992cff055d8cc388319f4', 'confirmation');
INSERT INTO public.relayer_documents VALUES ('stop', '', 'Köln 5', '\x0072656c617965723a383338346339326567414141414142724e4535494e7679615a6b623541335847743343414f567073574879655f4d6d6b39456e4664347356564e573664395f477571525a2d71445f48467439594565347377486763375438585264775263746a79495a4d2d304d346831307465575142644654482d6d44333636674a524d733d', 1, 1, 'active', '2025-01-01 00:00:00+00', '1bedbefa4166c12e41997b0a179ae388', 'confirmation');
INSERT INTO public.relayer_documents VALUES ('stop', '', 'Köln 6', '\x0072656c617965723a383338346339326567414141414142724e453549565167564d554566624a6832774161557169732d6b68586a4e6341444d6641754b4546765a724632705a685049543151712d323463375a57316e354175367253394e5256464b5a7278514f64315549516a62456b2d49435657535a7056657154574e47506473344f5634673d', 1, 2, 'completed', '2025-01-01 00:00:00+00', '0f51fe1b3fc9c7754eaaa33fefb6edca', NULL);
INSERT INTO public.relayer_documents VALUES ('stop', '', 'Köln 3', '\x0072656c617965723a383338346339326567414141414142724e45354a737333497a554c49616d355f5a4c6d71497a4f54662d7a7646746d6e67366f373674484c6e41376350666a51674c6a425545456e714867466c576459347435765573547836746b674a71436c5039614a6b384b625544654a43624377765363625133547778443676716d453d', 1, 3, 'rejected', '2025-01-01 00:00:00+00', '2d13650859fdcb7f1e31a4013bfd53fc', 'confirmation');
INSERT INTO public.relayer_history VALUES (1, 'tours', 'wanted-1', 'tours.wanted', '\x0072656c617965723a383338346339326567414141414142724e453546316b474e6341366563495f54516c33454b6456476e34374356423530754d45334252527a5958617a584e667233377659796a6a653732636f3354302d5172786c4a654672506c4e4561724f32334d344841716d4e67413d3d', 1, 'relayer', NULL, NULL, NULL, NULL, 'tours		1', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', NULL);
INSERT INTO public.relayer_history VALUES (2, 'tours', 'wanted-2', 'tours.wanted', '\x0072656c617965723a383338346339326567414141414142724e45354769757751754d6843764c53795667597a73634d526c5958736e38656b38776b655a4a5f5a477a78727a6753744872364d6b74385a31347334783457324539536b52567161437443516531726a7149334c505f71395f673d3d', 1, 'relayer', NULL, NULL, NULL, NULL, 'tours		2', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', NULL);
INSERT INTO public.relayer_history VALUES (3, 'tours', 'wanted-3', 'tours.wanted', '\x0072656c617965723a383338346339326567414141414142724e453547625f636b4832396b746a48677248536d684376496f5f4a57345965792d6e7952543642446659696332544235416f5f4955594d3676785973663842446837616570574231545f7170417055396461314778496b6879413d3d', 1, 'relayer', NULL, NULL, NULL, NULL, 'tours		3', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', NULL);
INSERT INTO public.relayer_history VALUES (4, 'tours', '01a2c451-c471-7099-931d-a9415fbc7235', 'step:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '3', 'wanted-3', NULL, NULL, 'tours		3', 'step', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', 'coach', NULL);
INSERT INTO public.relayer_history VALUES (5, 'tours', 'wanted-4', 'tours.wanted', '\x0072656c617965723a383338346339326567414141414142724e45354868663479613668654764775f6c6b4536365252504569587578466331554e483070565043627244665462725864515575536642774b3139664830626f547a35355443787768614b3966687067345170526f4e546353773d3d', 1, 'relayer', NULL, NULL, NULL, NULL, 'tours		4', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', NULL);
INSERT INTO public.relayer_history VALUES (6, 'tours', '01a2c451-c5a7-73ae-8032-e57638c531a8', 'step:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '4', 'wanted-4', NULL, NULL, 'tours		4', 'step', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', 'coach', NULL);
INSERT INTO public.relayer_history VALUES (7, 'tours', 'wanted-5', 'tours.wanted', '\x0072656c617965723a383338346339326567414141414142724e45354850374f736f724f336f586930526c434d512d506a64747134547559646453597746487352764e75735f435a724d59396a3639345637314b3267425a36327a336670646b43745972546735784f78514a555f34494932513d3d', 1, 'relayer', NULL, NULL, NULL, NULL, 'tours		5', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', NULL);
INSERT INTO public.relayer_history VALUES (8, 'tours', '01a2c451-c6fd-7089-9a35-baefc3a69707', 'step:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '5', 'wanted-5', NULL, NULL, 'tours		5', 'step', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', 'coach', NULL);
INSERT INTO public.relayer_history VALUES (9, 'tours', 'wanted-6', 'tours.wanted', '\x0072656c617965723a383338346339326567414141414142724e45354850567249765131714a425a736b31734464552d2d41444e306c6b2d6b584a564a71546943784c454e684d4f636e324c64617a61584b364158686453585947687467575a50685f6837726b42524f5236526446624d37413d3d', 1, 'relayer', NULL, NULL, NULL, NULL, 'tours		6', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', NULL);
INSERT INTO public.relayer_history VALUES (10, 'tours', '01a2c451-c823-7603-8c10-aea65094ad96', 'step:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '6', 'wanted-6', NULL, NULL, 'tours		6', 'step', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', 'coach', NULL);
INSERT INTO public.relayer_history VALUES (11, 'tours', '01a2c451-c519-71b1-9421-7b36abf4f262', 'step:stops', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '3', '01a2c451-c471-7099-931d-a9415fbc7235', NULL, NULL, 'tours		3', 'step', 'applied', 'active', NULL, '[["01a2c451-c9c9-71e7-a6e7-6722fe7ad5d2","mail.send"],["01a2c451-c9cd-72ab-9793-b5d48481443d","stops.wanted"]]', '2025-01-01 00:00:00+00', 'stops', NULL);
INSERT INTO public.relayer_history VALUES (12, 'stops', '01a2c451-c9cd-72ab-9793-b5d48481443d', 'stops.wanted', '\x0072656c617965723a383338346339326567414141414142724e45354970423079522d30346a59434671484965756159796362624c305758716765424947517536613768616e4169374174383669707837506773362d426b41694e376658756f2d33794273724771514f30594831667a707743775655453242597a5835466638434a7744395058773d', 1, 'relayer', '3', '01a2c451-c519-71b1-9421-7b36abf4f262', NULL, NULL, 'stop		Köln 3', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', 'tours		3');
INSERT INTO public.relayer_history VALUES (13, 'tours', '01a2c451-c6a1-7646-96db-971193f3494b', 'step:stops', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '4', '01a2c451-c5a7-73ae-8032-e57638c531a8', NULL, NULL, 'tours		4', 'step', 'applied', 'active', NULL, '[["01a2c451-caaf-75c6-a5ae-893bf9b8144c","mail.send"],["01a2c451-caaf-75c6-a5ae-893c602e338d","stops.wanted"]]', '2025-01-01 00:00:00+00', 'stops', NULL);
INSERT INTO public.relayer_history VALUES (14, 'stops', '01a2c451-caaf-75c6-a5ae-893c602e338d', 'stops.wanted', '\x0072656c617965723a383338346339326567414141414142724e4535493348375670374b4146394e6137716f6b564666696e47797234764f6575743544376553646f473771674e3779365959586435483649537831522d595648714e486c6b4b615f46467171433972677562447370696a54356b41616d5277414779757853464b6d695a454b32343d', 1, 'relayer', '4', '01a2c451-c6a1-7646-96db-971193f3494b', NULL, NULL, 'stop		Köln 4', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', 'tours		4');
INSERT INTO public.relayer_history VALUES (15, 'tours', '01a2c451-c7d5-70aa-85fc-86fea7f3a76c', 'step:stops', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '5', '01a2c451-c6fd-7089-9a35-baefc3a69707', NULL, NULL, 'tours		5', 'step', 'applied', 'active', NULL, '[["01a2c451-cb8f-77cc-b337-59c614a80769","mail.send"],["01a2c451-cb8f-77cc-b337-59c7f6a11154","stops.wanted"]]', '2025-01-01 00:00:00+00', 'stops', NULL);
INSERT INTO public.relayer_history VALUES (16, 'stops', '01a2c451-cb8f-77cc-b337-59c7f6a11154', 'stops.wanted', '\x0072656c617965723a383338346339326567414141414142724e4535497a7a3142574f3330495f3633492d4665656e563263486654736b3230306f303450705a51456f655f485f72346f695a4235454b54783135504e73306531717277616d36797a6c64486c41582d4935644649656b537a5a725a4e726a495a5f2d41304d44372d4d6b5f65486b3d', 1, 'relayer', '5', '01a2c451-c7d5-70aa-85fc-86fea7f3a76c', NULL, NULL, 'stop		Köln 5', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', 'tours		5');
INSERT INTO public.relayer_history VALUES (17, 'tours', '01a2c451-c8e5-777c-a9de-6539f08c4e70', 'step:stops', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '6', '01a2c451-c823-7603-8c10-aea65094ad96', NULL, NULL, 'tours		6', 'step', 'applied', 'active', NULL, '[["01a2c451-cc2b-7446-8d53-bac658883478","mail.send"],["01a2c451-cc2b-7446-8d53-bac745d94064","stops.wanted"]]', '2025-01-01 00:00:00+00', 'stops', NULL);
INSERT INTO public.relayer_history VALUES (18, 'stops', '01a2c451-cc2b-7446-8d53-bac745d94064', 'stops.wanted', '\x0072656c617965723a383338346339326567414141414142724e45354932364d6d4451776e5f43305669506d35354b7433623142386239675470574659397a7538656e4b72525f6c4b5749615f57415135377359622d644c794a634c674d4936726d50665554594c6b556b517042535139525f424c517330347741713648355f4e56335a4a79364d3d', 1, 'relayer', '6', '01a2c451-c8e5-777c-a9de-6539f08c4e70', NULL, NULL, 'stop		Köln 6', 'message', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', 'tours		6');
INSERT INTO public.relayer_history VALUES (19, 'stops', '01a2c451-c00e-7189-b056-4eb02bba33e7', 'stops.confirmed', '\x0072656c617965723a383338346339326567414141414142724e4535496b654c767551396d7079596f63394f4a6731774347574e7634336f72524e4942494652373354394e4b647241684e63375854526e32494c795359683370584c75694b51424b462d43343347474c79535168454b72446941394d6874734c6c6d6d34414949793666755468773d', 1, 'relayer', NULL, NULL, NULL, NULL, 'stop		Köln 6', 'step', 'applied', 'completed', NULL, '[]', '2025-01-01 00:00:00+00', 'confirmation', NULL);
INSERT INTO public.relayer_history VALUES (20, 'tours', '01a2c451-cc2b-7446-8d53-bac745d94064', 'relayer.child_ended', '\x0072656c617965723a383338346339326567414141414142724e4535494b6a32746937795370444763567473446a76645a4a436162626c4e51633738384576706b5f6568766855574f34783668476363736a7268704a37363567766a523374367a5a545567414d4f54655637574e5a4b4c43654e337272765157443762447a394c4967506353734b66683237316851504d70715a5f77646338317059544e30663539445365464d55764d6c3036696846364d316c42346c474d304e6e69522d485576645974535346536f31775f475037635756336b4e626b4d506d336a', 1, 'relayer.child', '6', NULL, NULL, NULL, 'tours		6', 'child', 'applied', 'active', NULL, '[]', '2025-01-01 00:00:00+00', '', 'stop		Köln 6');
INSERT INTO public.relayer_history VALUES (21, '', '01a2c451-cdaa-733d-b376-a147b9380620', 'relayer.reject', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '3', NULL, NULL, '{"by": "root"}', 'tours		3', 'outside', 'applied', 'compensating', 'strike', '[]', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_history VALUES (22, 'mail', '01a2c451-c9c9-71e7-a6e7-6722fe7ad5d2', 'mail.send', '\x0072656c617965723a383338346339326567414141414142724e453549555978696a6d665770363265505854674a6b5a593772554c61662d52646f6a4741464e6975644941532d743241464f383064427a65426f5545724c537672524c38496f4f46626d5443777847554f484566427456575577494e7731487a7144615a6e4d5868775f796d44773d', 1, 'relayer', '3', '01a2c451-c519-71b1-9421-7b36abf4f262', NULL, NULL, 'tours		3', 'withdrawal', 'discarded', 'compensating', 'strike', '[]', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_history VALUES (23, '', '01a2c451-ce82-7032-a7a3-1542c250707a', 'relayer.reject', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', 'Köln 3', NULL, NULL, NULL, 'stop		Köln 3', 'outside', 'applied', 'compensating', 'Its parent was rejected: strike', '[]', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_history VALUES (24, '', '01a2c451-cf08-7648-9218-ccd4388797f4', 'relayer.edit', '\x0072656c617965723a383338346339326567414141414142724e45354a4c6f31716e7079782d685857445353437768717572567733307a3551726a70674a7658716b5476336b4342666e637268423463584b6b33676f627661646a394479626a5069306c43433238454d426c6b656e64334e6a70516162746e575f4c79574546674d4a634b614d45337833364e554735565636704d4263315056444a42', 1, 'relayer', '6', NULL, NULL, '{"by": "kim"}', 'tours		6', 'repair', 'applied', 'active', 'a wish', '[]', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_history VALUES (25, 'stops', '01a2c451-ceb2-765c-a913-1f694026f303', 'relayer.saga_rejected', '\x0072656c617965723a383338346339326567414141414142724e45354a64334b527875696a647967785a6f6e655876596f55557449765041684978676161466678554d4e71737942555f50786c434f656c7747784550417453493246482d4f6c5a49657452535453766e63326e397948385f575466637a3559572d6b4431303041536348374c7a6b4d37436a48685163566d4463796134534b33343966', 1, 'relayer', 'Köln 3', NULL, NULL, NULL, 'stop		Köln 3', 'rejection', 'applied', 'rejected', 'Its parent was rejected: strike', '[]', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_history VALUES (26, 'tours', '01a2c451-c9cd-72ab-9793-b5d48481443d', 'relayer.child_ended', '\x0072656c617965723a383338346339326567414141414142724e45354a5778384e627249344f7878564e794b4c4a4c3069386d394f456350633373355a344136795361424f5763617079716a4174686a674e6f64365045395748796a6f4f6f676c4a756d7a454d37376c67766748514d4f3374693070464b713171444f2d75393870527342742d49326e384666365f5459722d6f64426a627078376134384373514c5a774b6e5f61476142686d3334544158376450734452594c5344557238576a306c527a453249514b7042477144716d5073786f4a5878773746546d584154445a743636566e526c644d53514f43555959513d3d', 1, 'relayer.child', '3', NULL, NULL, NULL, 'tours		3', 'child', 'late', 'compensating', NULL, '[]', '2025-01-01 00:00:00+00', '', 'stop		Köln 3');
INSERT INTO public.relayer_history VALUES (27, '', '01a2c451-d0e1-77ea-a062-e88e2fff3924', 'relayer.reject', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '2', NULL, NULL, '{"by": "root"}', 'tours		2', 'outside', 'applied', 'compensating', 'no answer', '[]', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_inbox VALUES ('wanted-1', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c020-779c-a817-32e20fa794e8', '96e44b60b606463851b1d935b4260cdf', 'mail', '2025-01-01 00:00:00+00', 9);
INSERT INTO public.relayer_inbox VALUES ('wanted-2', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('wanted-3', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c471-7099-931d-a9415fbc7235', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('wanted-4', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c5a7-73ae-8032-e57638c531a8', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('wanted-5', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c6fd-7089-9a35-baefc3a69707', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('wanted-6', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c823-7603-8c10-aea65094ad96', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c519-71b1-9421-7b36abf4f262', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c9cd-72ab-9793-b5d48481443d', '3b097fa8668b06f7800733f752f24154', 'stops', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c6a1-7646-96db-971193f3494b', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-caaf-75c6-a5ae-893c602e338d', '3b097fa8668b06f7800733f752f24154', 'stops', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c005-70e8-8ad1-f58b3ecef45d', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', 7);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c7d5-70aa-85fc-86fea7f3a76c', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-cb8f-77cc-b337-59c7f6a11154', '3b097fa8668b06f7800733f752f24154', 'stops', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c8e5-777c-a9de-6539f08c4e70', 'bc9b7d525134214cd6cf05b6e89fc75f', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-cc2b-7446-8d53-bac745d94064', '3b097fa8668b06f7800733f752f24154', 'stops', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c00e-7189-b056-4eb02bba33e7', '3b097fa8668b06f7800733f752f24154', 'stops', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-cc2b-7446-8d53-bac745d94064', '959efc8474111a6fb9081e3dc84f645e', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-ceb2-765c-a913-1f694026f303', '3b097fa8668b06f7800733f752f24154', 'stops', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_inbox VALUES ('01a2c451-c9cd-72ab-9793-b5d48481443d', '959efc8474111a6fb9081e3dc84f645e', 'tours', '2025-01-01 00:00:00+00', NULL);
INSERT INTO public.relayer_outbox VALUES (9, 'mail', '01a2c451-c020-779c-a817-32e20fa794e8', 'mail.send', '\x0072656c617965723a383338346339326567414141414142724e4535463366765f4958344e6c74646a75796265794b4a506a3966455f634e696e325f706132557a6c69614d34306d565333434a7531397459386f337059637158476870454e42576130454d747431675874536b644e375965697341776b424c3666376f596941505364626c4e7a6f3d', 1, 'relayer', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 01:00:00+00', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', NULL, '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_outbox VALUES (10, 'tours', '01a2c451-c160-75e7-a8fd-4018eebde096', 'step:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '1', 'wanted-1', NULL, NULL, '1', 'tours		1', NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 01:00:00+00', 1, 'TimeoutError: 534344ec4da0c8a6fe925c66b66d3da5', NULL, NULL, NULL, NULL, '{"is_attempted": true}', NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (24, 'mail', '01a2c451-cb8f-77cc-b337-59c614a80769', 'mail.send', '\x0072656c617965723a383338346339326567414141414142724e45354977574472585f3245494a69746158686975717a373564516c5a4b756648674d38475373464c4a7142505048534e6d3451344c4870365063344f682d746873444f7a464c744f3069576e5132475662674e4d3354747a6b4b3950736c4849776c4c69634d456c38526b6c53513d', 1, 'relayer', '5', '01a2c451-c7d5-70aa-85fc-86fea7f3a76c', NULL, NULL, '5', NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-02 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL, NULL, 'tours		5', 'withdrawable', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (22, 'mail', '01a2c451-caaf-75c6-a5ae-893bf9b8144c', 'mail.send', '\x0072656c617965723a383338346339326567414141414142724e4535496931692d637a6a564a624c5f5a505f395634464b6b5655366c3549432d58466c6254474f444178307573656f685377466334797438305a7873417376744e764e776334347730456f66475967644b2d354a30755a326c4861755364564e48415331362d764268714a5162413d', 1, 'relayer', '4', '01a2c451-c6a1-7646-96db-971193f3494b', NULL, NULL, '4', NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-02 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL, NULL, 'tours		4', 'withdrawable', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (7, 'tours', '01a2c451-c005-70e8-8ad1-f58b3ecef45d', 'tours.paid', '\x0072656c617965723a383338346339326567414141414142724e453546533030712d7553394749437856556a383531354d5a43422d737664796d4d63577a3546746f4b6f6539626670676a7938663878763075653161655a326b6d73726d502d703473722d7463704d7a4369506c48656636413d3d', 1, 'relayer', NULL, NULL, NULL, NULL, '4', 'tours		4', NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:01+00', 0, NULL, '2025-01-01 00:00:00+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (26, 'mail', '01a2c451-cc2b-7446-8d53-bac658883478', 'mail.send', '\x0072656c617965723a383338346339326567414141414142724e4535496972716f62793650486b6a7141617774302d76334c316e5a71616f3849416b676a57304e4a483839745f54495574515a56435876755f38544e666a48636d325179726f495f4565636b6a5f6b454c6e312d665f4a355830444f586d3178584d693853424d337072504f39593d', 1, 'relayer', '6', '01a2c451-c8e5-777c-a9de-6539f08c4e70', NULL, NULL, '6', NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-02 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL, NULL, 'tours		6', 'withdrawable', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (29, 'tours', '01a2c451-cd1b-7685-873e-cc84ed411ec0', 'sleep:rest', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '6', '01a2c451-cc2b-7446-8d53-bac745d94064', NULL, NULL, '6', 'tours		6', NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 01:00:00+00', 0, NULL, NULL, NULL, NULL, NULL, '{"has_position": true}', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (30, 'tours', '01a2c451-cd1b-7685-873e-cc8311441ebb', 'within:payment', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '6', '01a2c451-cc2b-7446-8d53-bac745d94064', NULL, NULL, '6', 'tours		6', NULL, 'payment', NULL, '2025-01-01 00:00:00+00', '2124-12-08 00:00:00+00', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (34, 'mail', '01a2c451-d0b8-741a-a099-8e41c6334e62', 'mail.send', '\x0072656c617965723a383338346339326567414141414142724e45354a702d3745544d4e474c6e6943474465744d4e56526f36635137304d4153466557677475617a79427a6f73304252367a364336434c666e4f43326467396d4b70323261675958312d3773706574576f7158775572777576757555476a5369534c5156423273427944467454303d', 1, 'relayer', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 10, '0990		', '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_outbox VALUES (11, 'tours', '01a2c451-c3c9-75dc-ae3e-c67dbef93a68', 'step:coach', '\x0072656c617965723a616e792d6b65793a7b7d', 1, 'relayer', '2', 'wanted-2', NULL, NULL, '2', 'tours		2', NULL, NULL, NULL, '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', 1, 'TimeoutError: 08de951a80c9db2109a09227c7d7c7a7', NULL, NULL, NULL, NULL, '{"is_attempted": true}', NULL, NULL, NULL, NULL, '2025-01-01 00:00:00+00', NULL, NULL);
INSERT INTO public.relayer_pauses VALUES ('mail', '2025-01-01 00:00:00+00');
INSERT INTO public.relayer_progress VALUES ('stop		Köln 3', 0, NULL, NULL, NULL, '{"steps": [["confirmation", "waiting"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('tours		4', 1, 'tours', NULL, NULL, '{"steps": [["stops", "children"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('stop		Köln 4', 0, NULL, NULL, NULL, '{"steps": [["confirmation", "waiting"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('tours		5', 1, 'tours', NULL, NULL, '{"steps": [["stops", "children"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('stop		Köln 5', 0, NULL, NULL, NULL, '{"steps": [["confirmation", "waiting"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('stop		Köln 6', 0, NULL, NULL, NULL, NULL);
INSERT INTO public.relayer_progress VALUES ('tours		6', 0, 'tours', NULL, NULL, '{"steps": [["payment", "waiting"], ["rest", "queued"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('tours		3', 0, 'tours', NULL, 'strike', '{"steps": [["stops", "children"]], "next": null, "completes": false}');
INSERT INTO public.relayer_progress VALUES ('tours		2', 0, NULL, NULL, 'no answer', NULL);
INSERT INTO public.relayer_schedules VALUES ('newsletter', '0 0 1 2 * in UTC', '2025-01-01 00:00:00+00', '2025-01-01 00:00:00+00', NULL, '2025-02-01 00:00:00+00', NULL);
INSERT INTO public.relayer_schema VALUES (2, 1);
INSERT INTO public.relayer_starts VALUES ('aef05f94383582b4ddbdbed1f97a937f', 1, '2025-01-01 00:00:01+00');
INSERT INTO public.relayer_timeouts VALUES ('tours		6', 'payment', '01a2c451-cd1b-7685-873e-cc8311441ebb');
INSERT INTO public.tours VALUES (1, '', 'coach', 1, 'active', '2025-01-01 00:00:00+00', 'a9de803c6343369025cec65caec0d6cf');
INSERT INTO public.tours VALUES (4, '+coach ', 'stops', 3, 'active', '2025-01-01 00:00:00+00', 'fcbf8ced2bc007e6b0dce0d0d583529c');
INSERT INTO public.tours VALUES (5, '+coach ', 'stops', 3, 'active', '2025-01-01 00:00:00+00', '54b3175ea9c5b670ba897fe4075d8f17');
INSERT INTO public.tours VALUES (6, 'edited ', 'payment', 5, 'active', '2025-01-01 00:00:00+00', '0432bbe2d0aa811193481cc169428f99');
INSERT INTO public.tours VALUES (3, '+coach ', 'stops', 5, 'compensating', '2025-01-01 00:00:00+00', 'ed56e6b0a3adae53811f80a331cfa7a9');
INSERT INTO public.tours VALUES (2, '', 'coach', 2, 'compensating', '2025-01-01 00:00:00+00', '16352015fdb591aeb911dc8fca63d7e6');
SELECT pg_catalog.setval('public.relayer_history_seq_seq', 27, true);
SELECT pg_catalog.setval('public.relayer_outbox_seq_seq', 34, true);
ALTER TABLE ONLY public.relayer_children
    ADD CONSTRAINT relayer_children_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.relayer_dead_letters
    ADD CONSTRAINT relayer_dead_letters_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.relayer_documents
    ADD CONSTRAINT relayer_documents_pkey PRIMARY KEY (name, tenant, key);
ALTER TABLE ONLY public.relayer_forms
    ADD CONSTRAINT relayer_forms_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.relayer_history
    ADD CONSTRAINT relayer_history_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.relayer_inbox
    ADD CONSTRAINT relayer_inbox_pkey PRIMARY KEY (message_id, scope);
ALTER TABLE ONLY public.relayer_outbox
    ADD CONSTRAINT relayer_outbox_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.relayer_pauses
    ADD CONSTRAINT relayer_pauses_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.relayer_progress
    ADD CONSTRAINT relayer_progress_pkey PRIMARY KEY (subject);
ALTER TABLE ONLY public.relayer_schedules
    ADD CONSTRAINT relayer_schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.relayer_schema
    ADD CONSTRAINT relayer_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.relayer_starts
    ADD CONSTRAINT relayer_starts_pkey PRIMARY KEY (name, number);
ALTER TABLE ONLY public.relayer_timeouts
    ADD CONSTRAINT relayer_timeouts_pkey PRIMARY KEY (subject, name);
ALTER TABLE ONLY public.relayer_waiters
    ADD CONSTRAINT relayer_waiters_pkey PRIMARY KEY (subject, channel);
ALTER TABLE ONLY public.tours
    ADD CONSTRAINT tours_pkey PRIMARY KEY (id);
CREATE INDEX relayer_children_child ON public.relayer_children USING btree (child);
CREATE INDEX relayer_children_parent ON public.relayer_children USING btree (parent, child);
CREATE INDEX relayer_dead_letters_cause ON public.relayer_dead_letters USING btree (consumer, type, error_type);
CREATE INDEX relayer_dead_letters_correlation ON public.relayer_dead_letters USING btree (correlation_id) WHERE ((correlation_id IS NOT NULL) AND (subject IS NULL) AND (sender IS NULL));
CREATE INDEX relayer_dead_letters_id ON public.relayer_dead_letters USING btree (message_id);
CREATE INDEX relayer_dead_letters_line ON public.relayer_dead_letters USING btree (line, seq) WHERE (line IS NOT NULL);
CREATE INDEX relayer_dead_letters_sender ON public.relayer_dead_letters USING btree (sender, seq) WHERE (sender IS NOT NULL);
CREATE INDEX relayer_dead_letters_subject ON public.relayer_dead_letters USING btree (subject) WHERE (subject IS NOT NULL);
CREATE INDEX relayer_history_sender ON public.relayer_history USING btree (sender) WHERE ((sender IS NOT NULL) AND ((subject IS NULL) OR (subject <> sender)));
CREATE INDEX relayer_history_subject ON public.relayer_history USING btree (subject, seq);
CREATE INDEX relayer_inbox_age ON public.relayer_inbox USING btree (received_at) WHERE (pending IS NULL);
CREATE INDEX relayer_outbox_correlation ON public.relayer_outbox USING btree (correlation_id) WHERE ((correlation_id IS NOT NULL) AND (subject IS NULL) AND (sender IS NULL));
CREATE INDEX relayer_outbox_due ON public.relayer_outbox USING btree (consumer, due_at, seq) WHERE (due_at IS NOT NULL);
CREATE INDEX relayer_outbox_held ON public.relayer_outbox USING btree (subject, due_at) WHERE (held_since IS NOT NULL);
CREATE INDEX relayer_outbox_id ON public.relayer_outbox USING btree (message_id) WHERE ((timeout IS NULL) AND (step IS NULL));
CREATE INDEX relayer_outbox_lane ON public.relayer_outbox USING btree (consumer, lane, ready_at, seq) WHERE (lane IS NOT NULL);
CREATE INDEX relayer_outbox_line ON public.relayer_outbox USING btree (line, seq) WHERE (line IS NOT NULL);
CREATE INDEX relayer_outbox_link ON public.relayer_outbox USING btree (sender, seq) WHERE (link IS NOT NULL);
CREATE INDEX relayer_outbox_running ON public.relayer_outbox USING btree (consumer) WHERE (is_running IS NOT NULL);
CREATE INDEX relayer_outbox_sender ON public.relayer_outbox USING btree (sender) WHERE ((sender IS NOT NULL) AND ((subject IS NULL) OR (subject <> sender)));
CREATE INDEX relayer_outbox_step ON public.relayer_outbox USING btree (subject) WHERE (step IS NOT NULL);
CREATE INDEX relayer_outbox_subject ON public.relayer_outbox USING btree (subject) WHERE ((subject IS NOT NULL) AND (timeout IS NULL));
CREATE INDEX relayer_outbox_timeout ON public.relayer_outbox USING btree (subject, timeout) WHERE (timeout IS NOT NULL);
CREATE INDEX relayer_outbox_undo ON public.relayer_outbox USING btree (subject) WHERE (undo IS NOT NULL);
CREATE INDEX relayer_outbox_urgent ON public.relayer_outbox USING btree (consumer, due_at) WHERE ((priority > 0) AND (due_at IS NOT NULL));
