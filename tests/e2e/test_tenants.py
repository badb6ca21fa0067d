"""Who may speak to the operator, and an install for a shared cluster."""

import base64
import json
import subprocess
import time

import pytest

from rtj.sandbox.layout import SandboxFolder
from tests.e2e import deployment
from tests.e2e.cluster import RTJ, CommandFailed
from tests.e2e.deployment import NAMESPACE
from tests.e2e.jobs import IDLE, manifest

UPGRADE = ("upgrade", "rtj", "charts/rtj", NAMESPACE, "--reuse-values", "--wait", "--timeout=90s", "--values=-")

DIAL = """
import asyncio, os, ssl, sys, aiohttp
async def dial():
    tls = ssl.create_default_context(cafile="/var/run/rtj/ca.crt")
    async with aiohttp.ClientSession(os.environ["RTJ_OPERATOR_URL"]) as session:
        async with session.post("/validate/guess", ssl=tls) as response:
            print(response.status)
        for token in sys.stdin.read().split(","):
            try:
                async with session.ws_connect("/link", ssl=tls, headers={"Authorization": f"Bearer {token}"}):
                    print("linked")
            except aiohttp.WSServerHandshakeError as error:
                print(error.status)
asyncio.run(dial())
"""


def reissued(cluster, token, expiry):
    """Kubernetes issues none for under ten minutes, so this signs it again with the sandbox's own key."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header, claims, _ = token.encode().split(b".")
    times = {"exp": int(expiry), "iat": int(expiry) - 3600, "nbf": int(expiry) - 3600}
    text = header + b"." + encoded(json.dumps(json.loads(base64.urlsafe_b64decode(claims + b"==")) | times).encode())
    key = SandboxFolder(cluster.sandbox.path).state.pki / "accounts.key"
    der = subprocess.run(["openssl", "dgst", "-sha256", "-sign", key], input=text, capture_output=True).stdout
    numbers = der[4 : 4 + der[3]], der[6 + der[3] :]
    return (text + b"." + encoded(b"".join(each[-32:].rjust(32, b"\0") for each in numbers))).decode()


def may(cluster, request, *scope):
    verb, _, resource = request.partition(" ")
    resource, _, part = resource.partition("/")
    asking = ("auth", "can-i", verb, resource, f"--subresource={part}", "--as=system:serviceaccount:rtj-system:rtj")
    return {"yes\n": True, "no\n": False}[cluster.kubectl(*asking, *scope, check=False)]


def test_only_a_live_token_bound_to_a_training_pod_opens_a_link(job):
    cluster, kubectl = job.apply(("sleep", "600"), replicas=1).cluster, job.cluster.kubectl
    job.wait_for_phase("Running")
    pod = job.pod_name(0)
    kubectl("run", job.name, "--image=none", f"--labels=rtj.dev/job-name={job.name}")

    def token(audience, bound_to=None):
        binding = ["--bound-object-kind=Pod", f"--bound-object-name={bound_to}"] if bound_to else []
        return kubectl("create", "token", "default", f"--audience={audience}", *binding).strip()

    good = token("rtj.dev", pod)
    answers = {
        "nonsense": "401",
        token("other", pod): "401",
        reissued(cluster, good, time.time() - 300): "401",
        token("rtj.dev"): "403",
        token("rtj.dev", job.name): "403",
        reissued(cluster, good, time.time() + 300): "linked",
        good: "linked",
    }
    said = kubectl("exec", "-i", pod, "--container=rtj-sidecar", "--", "python", "-c", DIAL, stdin=",".join(answers))

    assert said.split() == ["401", *answers.values()]
    assert kubectl("exec", pod, "--", "sh", "-c", "test -e /var/run/rtj || echo no credentials") == "no credentials\n"


@pytest.mark.parametrize("request_", ["get secrets", "patch nodes", "create pods/exec", "update rtj", "update leases"])
def test_the_operator_may_do_no_more_than_it_needs(cluster, request_):
    assert not may(cluster, request_)


@pytest.mark.slow
def test_new_certificates_named_namespaces_and_policies_leave_a_job_running(job):
    cluster = job.cluster
    job.apply(IDLE, replicas=2).wait_for_phase("Running")
    pods, old_ca = job.pod_uids(), job.pods()[0]["metadata"]["annotations"]["rtj.dev/operator-ca"]
    strict = {"namespaces": ["default"], "networkPolicy": {"enabled": True}, "certificates": {"rotation": job.name}}
    elsewhere = manifest(job.name) | {"metadata": {"name": job.name, "namespace": "kube-public"}}

    cluster.helm(*UPGRADE, stdin=json.dumps(strict))
    try:
        deployment.wait_for_leader(cluster)
        with pytest.raises(CommandFailed, match="does not serve the namespace kube-public"):
            cluster.apply(elsewhere)
        assert "does not serve" in cluster.run(RTJ, "doctor", "--namespace=kube-public", check=False)
        assert may(cluster, "create pods") and not may(cluster, "list pods", "--namespace=kube-public")
        selector = f"--selector=rtj.dev/job-name={job.name}"
        [policy] = json.loads(cluster.kubectl("get", "networkpolicies", selector, "--output=json"))["items"]
        assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]
        assert job.pods()[0]["metadata"]["annotations"]["rtj.dev/operator-ca"] != old_ca

        assert job.pod_uids() == pods
        assert job.finish()["attempt"] == 1  # it takes both pods' links
    finally:
        cluster.helm(*UPGRADE, stdin=json.dumps({"namespaces": [], "networkPolicy": {"enabled": False}}))
        deployment.wait_for_leader(cluster)
