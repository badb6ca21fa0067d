"""A small API server on loopback, for the commands that only read. conftest.py has the fixtures `server` and `rtj`."""

import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from rtj.api import names
from rtj.api.model import format_time, parse_time

TOKEN = "users-own"
_PATH = re.compile(
    r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/(?P<namespace>[^/]+)(?=/))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+))?(?:/(?P<part>\w+))?"
)


@dataclass
class Request:
    path: str
    query: dict
    headers: dict


class ApiServer:
    """Holds objects by plural, whatever their group. `answers` maps a path's end to a (code, body) to send instead."""

    def __init__(self):
        self.objects = defaultdict(dict)  # by plural, then by (namespace, name)
        self.logs = defaultdict(list)  # (time, bytes) by pod
        self.answers = {}
        self.requests = []
        self.page_size = 500
        self.changed = threading.Condition()
        self.cuts = 0
        self.stalls = lambda request: False  # whether to leave it unanswered until the streams are cut
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.api = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.002], daemon=True).start()

    def kubeconfig(self, context="test", user=None, **settings):
        return {
            "current-context": context,
            "clusters": [{"name": context, "cluster": {"server": self.url}}],
            "users": [{"name": context, "user": user or {"token": TOKEN}}],
            "contexts": [{"name": context, "context": {"cluster": context, "user": context, **settings}}],
        }

    def put(self, plural, body):
        with self.changed:
            self.objects[plural][body["metadata"].get("namespace"), body["metadata"]["name"]] = body
            self.changed.notify_all()
        return body

    def get(self, plural, name, namespace="default"):
        return self.objects[plural].get((namespace, name))

    def delete(self, plural, name, namespace="default"):
        with self.changed:
            del self.objects[plural][namespace, name]
            self.changed.notify_all()

    def log(self, pod, time, *lines):
        with self.changed:
            self.logs[pod] += [(time + index / 1000, f"{line}\n".encode()) for index, line in enumerate(lines)]
            self.changed.notify_all()

    def forbid(self, plural, verb="get"):
        message = f'{plural} is forbidden: User "ada" cannot {verb} resource "{plural}" in API group ""'
        self.answers[f"/{plural}"] = 403, {"message": message}

    def cut_streams(self):
        with self.changed:
            self.cuts += 1
            self.changed.notify_all()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self.cut_streams()


def job(name="gpt", namespace="default", status=None, **spec):
    """`status` is a JobStatus, or its JSON."""
    template = {"spec": {"containers": [{"name": "trainer", "image": "i", "command": ["python", "train.py"]}]}}
    metadata = {"name": name, "namespace": namespace, "uid": f"uid-{name}", "creationTimestamp": format_time(10**6)}
    body = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata}
    body["spec"] = {"replicas": 3, "template": template, **spec}
    return body if status is None else body | {"status": status if isinstance(status, dict) else status.to_json()}


def pod(name, node_rank, job="gpt", first_attempt=1, state="running", node="node1"):
    labels = {
        names.JOB_NAME_LABEL: job,
        names.NODE_RANK_LABEL: str(node_rank),
        names.FIRST_ATTEMPT_LABEL: str(first_attempt),
    }
    metadata = {"name": name, "namespace": "default", "uid": f"uid-{name}", "labels": labels}
    metadata |= {"creationTimestamp": format_time(0), "ownerReferences": [{"kind": names.KIND, "uid": f"uid-{job}"}]}
    details = {"running": {"startedAt": format_time(1)}, "terminated": {"exitCode": 0}, "waiting": {}}[state]
    status = {
        "phase": {"running": "Running", "terminated": "Succeeded", "waiting": "Pending"}[state],
        "containerStatuses": [{"name": "trainer", "state": {state: details}}],
    }
    return {"metadata": metadata, "spec": {"nodeName": node} if node else {}, "status": status}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        api, url = self.server.api, urlsplit(self.path)
        request = Request(url.path, dict(parse_qsl(url.query)), dict(self.headers))
        api.requests.append(request)
        with api.changed:
            if api.stalls(request):
                api.changed.wait_for(lambda cuts=api.cuts: cuts != api.cuts)
                return
        try:
            if answer := self._answer(api, request):
                self._begin(answer[0])
                self.wfile.write(answer[1] if isinstance(answer[1], bytes) else json.dumps(answer[1]).encode())
        except ConnectionError:
            pass

    def _answer(self, api, request):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"message": "Unauthorized"}
        if answer := next((each for end, each in api.answers.items() if request.path.endswith(end)), None):
            return answer
        if not (match := _PATH.fullmatch(request.path)):
            return 404, b"404 page not found"
        namespace, plural, name = (part and unquote(part) for part in match.group("namespace", "plural", "name"))
        if name is None:
            return (self._watch if "watch" in request.query else self._list)(api, plural, namespace, request.query)
        if (found := api.get(plural, name, namespace)) is None:
            return 404, {"message": f'{plural} "{name}" not found', "details": {"name": name, "kind": plural}}
        if match["part"] == "log":
            return self._log(api, namespace, name, request.query)
        return 200, found

    def _begin(self, code):
        self.send_response(code)
        self.end_headers()

    def _list(self, api, plural, namespace, query):
        items, start = list(_selected(api, plural, namespace, query).values()), int(query.get("continue", 0))
        end = start + min(api.page_size, int(query.get("limit", api.page_size)))
        metadata = {"resourceVersion": "1", **({"continue": str(end)} if end < len(items) else {})}
        return 200, {"metadata": metadata, "items": items[start:end]}

    def _watch(self, api, plural, namespace, query):
        with api.changed:
            known, cuts = {}, api.cuts
            self._begin(200)
            while cuts == api.cuts:
                now = _selected(api, plural, namespace, query)
                events = [("DELETED", body) for key, body in known.items() if key not in now]
                events += [("MODIFIED" if key in known else "ADDED", each) for key, each in now.items()]
                for kind, body in events:
                    if kind != "MODIFIED" or body not in known.values():
                        self.wfile.write(json.dumps({"type": kind, "object": body}).encode() + b"\n")
                known = now
                api.changed.wait()

    def _log(self, api, namespace, name, query):
        def state():
            found = api.get("pods", name, namespace)
            return found and next(iter(found["status"]["containerStatuses"][0]["state"]))

        if state() == "waiting":
            return 400, {"message": f'container "trainer" in pod "{name}" is waiting to start: PodInitializing'}
        with api.changed:
            sent, cuts = 0, api.cuts
            self._begin(200)
            while cuts == api.cuts:
                for time, line in api.logs[name][sent:]:
                    if time >= parse_time(query.get("sinceTime", 0)):
                        self.wfile.write(f"{format_time(time)} ".encode() * ("timestamps" in query) + line)
                sent = len(api.logs[name])
                if "follow" not in query or state() != "running":
                    break
                api.changed.wait()
        return None


def _selected(api, plural, namespace, query):
    def matches(selector, read):
        terms = (term.partition("=") for term in selector.split(",") if term)
        return all(read(key) == value if equals else read(key) is not None for key, equals, value in terms)

    def field(body, path):
        for key in path.split("."):
            body = (body or {}).get(key)
        return body

    return {
        key: body
        for key, body in list(api.objects[plural].items())
        if namespace in (None, key[0])
        and matches(query.get("labelSelector", ""), body["metadata"].get("labels", {}).get)
        and matches(query.get("fieldSelector", ""), lambda path, body=body: field(body, path))
    }
