"""A collector on loopback, and a reader of its requests on OpenTelemetry's own definitions."""

import collections
import gzip
import http.server
import os
import threading
import time

import pytest
import support

Sample = collections.namedtuple("Sample", "kind resource attributes stack link value")
Post = collections.namedtuple("Post", "time path headers body")


def service():
    return support.package(
        "opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2"
    )


def decode(body):
    """Also checks what the specification demands of the dictionary."""
    request = service().ExportProfilesServiceRequest.FromString(body)
    known = type(request).FromString(body)
    known.DiscardUnknownFields()
    assert known.ByteSize() == request.ByteSize()
    for field in request.dictionary.DESCRIPTOR.fields:
        rows = getattr(request.dictionary, field.name)
        rows = [row.encode() if isinstance(row, str) else row.SerializeToString() for row in rows]
        assert rows[0] == b"" and len(set(rows)) == len(rows), field.name
    return request


def profiles(body):
    resources = decode(body).resource_profiles
    return [
        p for resource in resources for scope in resource.scope_profiles for p in scope.profiles
    ]


def samples(*bodies):
    """Stacks are function names, root first."""
    found = []
    for request in map(decode, bodies):
        for resource in request.resource_profiles:
            where = {pair.key: plain(pair.value) for pair in resource.resource.attributes}
            for profile in resource.scope_profiles[0].profiles:
                found += [resolve(request.dictionary, where, profile, s) for s in profile.samples]
    return found


def plain(value):
    return getattr(value, value.WhichOneof("value"))


def resolve(tables, resource, profile, sample):
    strings = tables.string_table
    pairs = [tables.attribute_table[index] for index in sample.attribute_indices]
    attributes = {strings[pair.key_strindex]: plain(pair.value) for pair in pairs}
    stack = []
    for index in reversed(tables.stack_table[sample.stack_index].location_indices):
        (line,) = tables.location_table[index].lines
        stack.append(strings[tables.function_table[line.function_index].name_strindex])
    link = tables.link_table[sample.link_index]
    link = (link.trace_id.hex(), link.span_id.hex()) if sample.link_index else None
    kind = profile.sample_type
    (value,) = sample.values
    kind = f"{strings[kind.type_strindex]}/{strings[kind.unit_strindex]}"
    return Sample(kind, resource, attributes, stack, link, value)


def totals(found, key):
    sums = collections.Counter()
    for sample in found:
        sums[key(sample)] += sample.value
    return dict(sums)


class Collector(http.server.ThreadingHTTPServer):
    """Gives each of `answers` once, as a status, headers and a body, and 200 after those."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.answers = [], []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def use_tls(self, context):
        self.url = self.url.replace("http", "https")
        self.context = context

    def finish_request(self, request, address):
        if self.url.startswith("https"):
            request = self.context.wrap_socket(request, server_side=True)
        with request:
            super().finish_request(request, address)

    def handle_error(self, request, address):
        """Tests refuse certificates and leave requests unanswered on purpose."""

    def bodies(self):
        return [post.body for post in self.posts]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.posts.append(Post(time.monotonic(), self.path, self.headers, body))
        self.server.may_answer.wait()
        answers = self.server.answers
        status, headers, body = answers.pop(0) if answers else (200, {}, b"")
        self.send_response(status)
        usual = {"Content-Type": "application/x-protobuf", "Content-Length": len(body)}
        for name, value in {**usual, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    """Also clears the variables that could send a request anywhere else."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()
