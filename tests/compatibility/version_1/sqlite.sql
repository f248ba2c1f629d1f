BEGIN TRANSACTION;
CREATE TABLE relayer_dead_letters (
	seq INTEGER NOT NULL, 
	consumer TEXT NOT NULL, 
	message_id TEXT NOT NULL, 
	type TEXT NOT NULL, 
	body BLOB NOT NULL, 
	version INTEGER NOT NULL, 
	source TEXT NOT NULL, 
	correlation_id TEXT, 
	causation_id TEXT, 
	tenant TEXT, 
	headers TEXT, 
	"key" TEXT, 
	subject TEXT, 
	line TEXT, 
	timeout TEXT, 
	undo TEXT, 
	created_at DATETIME NOT NULL, 
	failed_at DATETIME NOT NULL, 
	attempts INTEGER NOT NULL, 
	error_type TEXT NOT NULL, 
	error TEXT NOT NULL, 
	PRIMARY KEY (seq)
);
INSERT INTO "relayer_dead_letters" VALUES(20,'shopping','01a2af51-7fe8-737d-86be-ae1efba0e5b0','baskets.added',X'7B226261736B6574223A22616461222C226974656D223A2270656172227D',1,'relayer',NULL,NULL,'acme',NULL,'ada','basket	acme	ada','751a6511b632f004a32f04b28067c145',NULL,NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:00:00.000000',1,'Broken','Broken: pear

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
INSERT INTO "relayer_dead_letters" VALUES(22,'mail','01a2af51-801a-75fd-845e-7789244f683a','mail.send',X'7B2274657874223A2264656164227D',1,'relayer',NULL,NULL,'acme',NULL,NULL,NULL,NULL,NULL,NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:00:00.000000',1,'Broken','Broken: 68606eca99e1b777db0253700affa27a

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
tests.compatibility.version_1.travel.Broken: 68606eca99e1b777db0253700affa27a
');
INSERT INTO "relayer_dead_letters" VALUES(32,'travel','01a2af51-930a-77a2-a7ce-279932e25199','trips.booked',X'7B2274726970223A332C2270617274223A22626F6174227D',1,'relayer',NULL,'3-boat','acme',NULL,'3','trips	acme	3',NULL,NULL,'{"reason": "cancelled", "entry": 9, "was_applied": true}','2025-01-01 00:00:00.000000','2025-01-01 00:00:00.000000',1,'Broken','Broken: boat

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
CREATE TABLE relayer_documents (
	name TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	body_version INTEGER NOT NULL, 
	saga_version BIGINT NOT NULL, 
	saga_status VARCHAR(16) NOT NULL, 
	saga_updated_at DATETIME NOT NULL, 
	saga_last_delivery VARCHAR(64), 
	PRIMARY KEY (name, tenant, "key")
);
INSERT INTO "relayer_documents" VALUES('basket','acme','ada',X'7B226974656D73223A5B226170706C65225D7D',1,1,'active','2025-01-01 00:00:00.000000','4aafabfb0cc8094ff46eb60544402d55');
CREATE TABLE relayer_history (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	consumer TEXT NOT NULL, 
	message_id TEXT NOT NULL, 
	type TEXT NOT NULL, 
	body BLOB NOT NULL, 
	version INTEGER NOT NULL, 
	source TEXT NOT NULL, 
	correlation_id TEXT, 
	causation_id TEXT, 
	tenant TEXT, 
	headers TEXT, 
	subject TEXT NOT NULL, 
	role TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	status TEXT NOT NULL, 
	reason TEXT, 
	sent TEXT NOT NULL, 
	recorded_at DATETIME NOT NULL
);
INSERT INTO "relayer_history" VALUES(1,'shopping','01a2af51-7fc0-7677-aa8b-6a0501d26a01','baskets.added',X'7B226261736B6574223A22616461222C226974656D223A226170706C65227D',1,'relayer',NULL,NULL,'acme',NULL,'basket	acme	ada','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(2,'travel','1-flight','trips.booked',X'7B2274726970223A312C2270617274223A22666C69676874227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	1','message','applied','active',NULL,'[["01a2af51-8526-7296-94a2-b9b957073491", "trips.ended"]]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(3,'travel','1-hotel','trips.booked',X'7B2274726970223A312C2270617274223A22686F74656C227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	1','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(4,'travel','1-car','trips.booked',X'7B2274726970223A312C2270617274223A22636172227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	1','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(5,'travel','2-flight','trips.booked',X'7B2274726970223A322C2270617274223A22666C69676874227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	2','message','applied','active',NULL,'[["01a2af51-89f5-7302-9a5c-d71c9ea1a0a0", "trips.ended"]]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(6,'travel','2-hotel','trips.booked',X'7B2274726970223A322C2270617274223A22686F74656C227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	2','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(7,'travel','2-car','trips.booked',X'7B2274726970223A322C2270617274223A22636172227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	2','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(8,'travel','3-flight','trips.booked',X'7B2274726970223A332C2270617274223A22666C69676874227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	3','message','applied','active',NULL,'[["01a2af51-8bb6-7477-93ee-b9ca3a09de30", "trips.ended"]]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(9,'travel','3-boat','trips.booked',X'7B2274726970223A332C2270617274223A22626F6174227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	3','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(10,'travel','3-car','trips.booked',X'7B2274726970223A332C2270617274223A22636172227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	3','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(11,'travel','4-flight','trips.booked',X'7B2274726970223A342C2270617274223A22666C69676874227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	4','message','applied','active',NULL,'[["01a2af51-8d18-7737-91f3-abd096ce1beb", "trips.ended"]]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(12,'travel','4-hotel','trips.booked',X'7B2274726970223A342C2270617274223A22686F74656C227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	4','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(13,'travel','4-car','trips.booked',X'7B2274726970223A342C2270617274223A22636172227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	4','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(14,'travel','5-flight','trips.booked',X'7B2274726970223A352C2270617274223A22666C69676874227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	5','message','applied','active',NULL,'[["01a2af51-8e08-73a4-a5fb-b5ac9a04b45d", "trips.ended"]]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(15,'travel','5-hotel','trips.booked',X'7B2274726970223A352C2270617274223A22686F74656C227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	5','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(16,'travel','5-car','trips.booked',X'7B2274726970223A352C2270617274223A22636172227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	5','message','applied','active',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(17,'travel','01a2af51-7eea-7687-97bd-2d223a444b2b','trips.ended',X'7B2274726970223A332C22686F77223A2263616E63656C6C6564227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	3','message','applied','compensating','cancelled','[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(18,'travel','01a2af51-7f13-77cb-a70a-8c204ac3e8ed','trips.ended',X'7B2274726970223A352C22686F77223A22636F6E6669726D6564227D',1,'relayer',NULL,NULL,'acme',NULL,'trips	acme	5','message','applied','completed',NULL,'[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(19,'travel','01a2af51-9004-77a9-bb8d-b76482ba9458','trips.ended',X'7B2274726970223A332C22686F77223A2263616E63656C6C6564227D',1,'relayer',NULL,'01a2af51-7eea-7687-97bd-2d223a444b2b','acme',NULL,'trips	acme	3','compensation','applied','compensating','cancelled','[]','2025-01-01 00:00:00.000000');
INSERT INTO "relayer_history" VALUES(20,'travel','01a2af51-91dd-730f-b951-5cf3783cd000','trips.booked',X'7B2274726970223A332C2270617274223A22636172227D',1,'relayer',NULL,'3-car','acme',NULL,'trips	acme	3','compensation','applied','compensating','cancelled','[]','2025-01-01 00:00:00.000000');
CREATE TABLE relayer_inbox (
	message_id TEXT NOT NULL, 
	scope TEXT NOT NULL, 
	consumer TEXT NOT NULL, 
	received_at DATETIME NOT NULL, 
	pending BIGINT, 
	PRIMARY KEY (message_id, scope)
);
INSERT INTO "relayer_inbox" VALUES('01a2af51-7fc0-7677-aa8b-6a0501d26a01','9554b8beb402bc41530782224e7b3a9b','shopping','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('01a2af51-801a-75fd-845e-7789244f683a','cb85286db4d7f3308aa6ff110b841b73','mail','2025-01-01 00:00:00.000000',22);
INSERT INTO "relayer_inbox" VALUES('1-flight','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('01a2af51-7fe8-737d-86be-ae1efba0e5b0','9554b8beb402bc41530782224e7b3a9b','shopping','2025-01-01 00:00:00.000000',20);
INSERT INTO "relayer_inbox" VALUES('01a2af51-802b-7180-95c7-72a3add91e79','cb85286db4d7f3308aa6ff110b841b73','mail','2025-01-01 00:00:00.000000',23);
INSERT INTO "relayer_inbox" VALUES('1-hotel','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('1-car','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('2-flight','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('2-hotel','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('2-car','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('3-flight','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('3-boat','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('3-car','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('4-flight','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('4-hotel','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('4-car','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('5-flight','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('5-hotel','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('5-car','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('01a2af51-7eea-7687-97bd-2d223a444b2b','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('01a2af51-7f13-77cb-a70a-8c204ac3e8ed','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('01a2af51-7f7a-7104-ba86-8951a076520c','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',18);
INSERT INTO "relayer_inbox" VALUES('01a2af51-9004-77a9-bb8d-b76482ba9458','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
INSERT INTO "relayer_inbox" VALUES('01a2af51-91dd-730f-b951-5cf3783cd000','52543b90a1a6348716d6d20ba8ecc754','travel','2025-01-01 00:00:00.000000',NULL);
CREATE TABLE relayer_outbox (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	consumer TEXT NOT NULL, 
	message_id TEXT NOT NULL, 
	type TEXT NOT NULL, 
	body BLOB NOT NULL, 
	version INTEGER NOT NULL, 
	source TEXT NOT NULL, 
	correlation_id TEXT, 
	causation_id TEXT, 
	tenant TEXT, 
	headers TEXT, 
	"key" TEXT, 
	subject TEXT, 
	line TEXT, 
	timeout TEXT, 
	undo TEXT, 
	created_at DATETIME NOT NULL, 
	due_at DATETIME, 
	attempts INTEGER DEFAULT 0 NOT NULL, 
	last_error TEXT, 
	held_since DATETIME, 
	claim BIGINT, 
	claimed_until DATETIME, 
	starts INTEGER
);
INSERT INTO "relayer_outbox" VALUES(18,'travel','01a2af51-7f7a-7104-ba86-8951a076520c','trips.booked',X'7B2274726970223A362C2270617274223A22686F74656C227D',1,'relayer',NULL,NULL,'acme',NULL,'6','trips	acme	6',NULL,NULL,NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:00:01.000000',0,NULL,'2025-01-01 00:00:00.000000',NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(21,'shopping','01a2af51-7ffb-7550-a829-00f11607bf3d','baskets.added',X'7B226261736B6574223A22616461222C226974656D223A22706C756D227D',1,'relayer',NULL,NULL,'acme',NULL,'ada','basket	acme	ada','751a6511b632f004a32f04b28067c145',NULL,NULL,'2025-01-01 00:00:00.000000',NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(23,'mail','01a2af51-802b-7180-95c7-72a3add91e79','mail.send',X'7B2274657874223A2272657472696564227D',1,'relayer',NULL,NULL,'acme',NULL,NULL,NULL,NULL,NULL,NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:00:00.100000',1,'TimeoutError',NULL,NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(24,'mail','01a2af51-8045-720b-b4d5-3a50dc5b1ebe','mail.send',X'7B2274657874223A227363686564756C6564227D',1,'relayer',NULL,NULL,'acme','{"greeting": "gr\u00fc\u00df dich"}',NULL,NULL,NULL,NULL,NULL,'2025-01-01 00:00:00.000000','2025-01-31 00:00:00.000000',0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(25,'travel','01a2af51-8526-7296-94a2-b9b957073491','trips.ended',X'7B2274726970223A312C22686F77223A2265787069726564227D',1,'relayer','1','1-flight','acme',NULL,'1','trips	acme	1',NULL,'expiry',NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:15:00.000000',0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(26,'travel','01a2af51-89f5-7302-9a5c-d71c9ea1a0a0','trips.ended',X'7B2274726970223A322C22686F77223A2265787069726564227D',1,'relayer','2','2-flight','acme',NULL,'2','trips	acme	2',NULL,'expiry',NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:15:00.000000',0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(33,'travel','01a2af51-9424-77ca-9328-5c6444d0a4de','trips.ended',X'7B2274726970223A322C22686F77223A22636F6E6669726D6564227D',1,'relayer',NULL,NULL,'acme',NULL,'2','trips	acme	2',NULL,NULL,NULL,'2025-01-01 00:00:00.000000','2025-01-01 00:00:00.000000',0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relayer_outbox" VALUES(34,'travel','01a2af51-94db-72c1-81e9-42aa3d1b3471','trips.booked',X'7B2274726970223A342C2270617274223A22636172227D',1,'relayer',NULL,'4-car','acme',NULL,'4','trips	acme	4',NULL,NULL,'{"reason": "fraud", "entry": 13, "was_applied": true}','2025-01-01 00:00:00.000000','2025-01-01 00:00:00.000000',0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE relayer_schema (
	version INTEGER NOT NULL, 
	compatible_from INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "relayer_schema" VALUES(1,1);
CREATE TABLE relayer_timeouts (
	subject TEXT NOT NULL, 
	name TEXT NOT NULL, 
	message_id TEXT NOT NULL, 
	PRIMARY KEY (subject, name)
);
INSERT INTO "relayer_timeouts" VALUES('trips	acme	1','expiry','01a2af51-8526-7296-94a2-b9b957073491');
INSERT INTO "relayer_timeouts" VALUES('trips	acme	2','expiry','01a2af51-89f5-7302-9a5c-d71c9ea1a0a0');
CREATE TABLE trips (
	tenant_id VARCHAR(255) NOT NULL, 
	id INTEGER NOT NULL, 
	log VARCHAR NOT NULL, 
	saga_version BIGINT DEFAULT 1 NOT NULL, 
	saga_status VARCHAR(16) DEFAULT 'active' NOT NULL, 
	saga_updated_at DATETIME DEFAULT CURRENT_TIMESTAMP NOT NULL, 
	saga_last_delivery VARCHAR(64), 
	PRIMARY KEY (tenant_id, id)
);
INSERT INTO "trips" VALUES('acme',1,'+flight +hotel +car ',3,'active','2025-01-01 00:00:00.000000','e9616cc5d302b1227c573dfbd729db55');
INSERT INTO "trips" VALUES('acme',2,'+flight +hotel +car ',3,'active','2025-01-01 00:00:00.000000','e6b331d404f6fa4b7de0f4936627a4ad');
INSERT INTO "trips" VALUES('acme',3,'+flight +boat +car -car ',6,'compensating','2025-01-01 00:00:00.000000','acda7c82ae2920d445dc202fb526e1f8');
INSERT INTO "trips" VALUES('acme',4,'+flight +hotel +car ',4,'compensating','2025-01-01 00:00:00.000000','608bde631ed48abd26eba71b68b9be32');
INSERT INTO "trips" VALUES('acme',5,'+flight +hotel +car ',4,'completed','2025-01-01 00:00:00.000000','0ae031182ab76e5630623c53df5f1cd9');
CREATE INDEX relayer_outbox_due ON relayer_outbox (consumer, due_at, seq) WHERE due_at IS NOT NULL;
CREATE INDEX relayer_outbox_held ON relayer_outbox (subject) WHERE held_since IS NOT NULL;
CREATE INDEX relayer_outbox_timeout ON relayer_outbox (subject) WHERE timeout IS NOT NULL;
CREATE INDEX relayer_outbox_line ON relayer_outbox (line, seq) WHERE line IS NOT NULL;
CREATE INDEX relayer_inbox_age ON relayer_inbox (received_at) WHERE pending IS NULL;
CREATE INDEX relayer_dead_letters_cause ON relayer_dead_letters (consumer, type, error_type);
CREATE INDEX relayer_dead_letters_subject ON relayer_dead_letters (subject) WHERE subject IS NOT NULL;
CREATE INDEX relayer_dead_letters_line ON relayer_dead_letters (line, seq) WHERE line IS NOT NULL;
CREATE INDEX relayer_history_subject ON relayer_history (subject, seq);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('relayer_outbox',34);
INSERT INTO "sqlite_sequence" VALUES('relayer_history',20);
COMMIT;
