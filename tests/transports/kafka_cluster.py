"""The cluster that is built into librdkafka, with the controls that its Python wrapper leaves out."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from confluent_kafka import cimpl

PRODUCE = 0  # Kafka's number for that request.


class BuiltInCluster:
    def __enter__(self):
        self._library = ctypes.CDLL(cimpl.__file__)
        error = ctypes.create_string_buffer(512)
        config = c_void_p(self._call("conf_new", returns=c_void_p))
        for name, value in {b"test.mock.num.brokers": b"1", b"log_level": b"2"}.items():
            assert self._call("conf_set", config, name, value, error, c_size_t(512)) == 0, error.value
        self._client = c_void_p(self._call("new", 0, config, error, c_size_t(512), returns=c_void_p))
        self._cluster = c_void_p(self._call("handle_mock_cluster", self._client, returns=c_void_p))
        self._call("mock_group_initial_rebalance_delay_ms", self._cluster, 0)
        self.servers = self._call("mock_cluster_bootstraps", self._cluster, returns=c_char_p).decode()
        return self

    def __exit__(self, *_):
        self._call("destroy", self._client)

    def create_topic(self, name, partitions):
        assert self._call("mock_topic_create", self._cluster, name.encode(), partitions, 1) == 0

    def stop(self):
        assert self._call("mock_broker_set_down", self._cluster, 1) == 0

    def start(self):
        assert self._call("mock_broker_set_up", self._cluster, 1) == 0

    def fail_next(self, request, *codes):
        errors = (c_int * len(codes))(*codes)
        self._call("mock_push_request_errors_array", self._cluster, request, c_size_t(len(codes)), errors)

    def _call(self, name, *arguments, returns=c_int):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = returns
        return function(*arguments)
