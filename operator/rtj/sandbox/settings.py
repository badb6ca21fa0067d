"""Command lines and configuration for the cluster's programs. Node-failure timings stay at Kubernetes' defaults."""

from pathlib import Path
from typing import Any

from rtj.sandbox.images import PAUSE_IMAGE
from rtj.sandbox.layout import (
    API_PORT,
    CONTROL_PLANE_ADDRESS,
    INNER_KUBECONFIG,
    INNER_PROGRAMS,
    INNER_RUNC_WRAPPER,
    INNER_SHARED,
    INNER_STATE,
    OPERATOR_NODE,
    OPERATOR_TAINT,
    POD_RANGE,
    SERVICE_RANGE,
    Machine,
)

CONTEXT = "rtj-sandbox"
CNI_FOLDER = Path("/run/cni-config")
STATIC_PODS = Path("/run/static-pods")
CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
_PKI = INNER_STATE.pki
_CLIENT_FLAGS = (
    f"--kubeconfig={INNER_KUBECONFIG}",
    "--leader-elect=false",
    "--secure-port=0",
    "--kube-api-qps=200",
    "--kube-api-burst=400",
)

ETCD = ("etcd", "--data-dir=/run/etcd", "--heartbeat-interval=20", "--election-timeout=100")
API_SERVER = (
    "kube-apiserver",
    "--etcd-servers=http://127.0.0.1:2379",
    f"--advertise-address={CONTROL_PLANE_ADDRESS}",
    f"--secure-port={API_PORT}",
    f"--tls-cert-file={_PKI}/server.crt",
    f"--tls-private-key-file={_PKI}/server.key",
    f"--token-auth-file={_PKI}/tokens.csv",
    "--authorization-mode=RBAC",
    "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
    f"--service-account-key-file={_PKI}/accounts.key",
    f"--service-account-signing-key-file={_PKI}/accounts.key",
    f"--service-cluster-ip-range={SERVICE_RANGE}",
    f"--kubelet-client-certificate={_PKI}/server.crt",
    f"--kubelet-client-key={_PKI}/server.key",
    "--kubelet-preferred-address-types=InternalIP",
    # No kube-proxy runs beside the API server, so it must connect to a webhook's pods rather than to its Service.
    "--enable-aggregator-routing",
)
CONTROLLER_MANAGER = (
    "kube-controller-manager",
    *_CLIENT_FLAGS,
    f"--root-ca-file={_PKI}/ca.crt",
    f"--service-account-private-key-file={_PKI}/accounts.key",
    # A claim that is made together with its volume binds only at the next sync.
    "--pvclaimbinder-sync-period=1s",
    "--flex-volume-plugin-dir=/run/volume-plugins",
)
SCHEDULER = ("kube-scheduler", *_CLIENT_FLAGS)

COREFILE = f"""\
cluster.local in-addr.arpa {{
    bind {CONTROL_PLANE_ADDRESS}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {INNER_KUBECONFIG} {CONTEXT}
    }}
}}
# There is no route out, so every other name fails at once.
. {{
    bind {CONTROL_PLANE_ADDRESS}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""

CONTAINERD = f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
disable_apparmor = true
disable_cgroup = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{INNER_PROGRAMS}/conda/lib/cni"
conf_dir = "{CNI_FOLDER}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{INNER_RUNC_WRAPPER}"
"""

KUBE_PROXY = {
    "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
    "kind": "KubeProxyConfiguration",
    "clientConnection": {"kubeconfig": str(INNER_KUBECONFIG)},
    "clusterCIDR": POD_RANGE,
    "mode": "nftables",
    # Zero leaves these host-wide settings alone.
    "conntrack": {"maxPerCore": 0, "tcpCloseWaitTimeout": "0s", "tcpEstablishedTimeout": "0s"},
}

SHARED_VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "shared"},
    "spec": {
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "1Ti"},
        "claimRef": {"namespace": "default", "name": "shared"},
        "hostPath": {"path": str(INNER_SHARED)},
    },
}
SHARED_CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "shared"},
    "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Ti"}}, "volumeName": "shared"},
}


def kubelet(machine: Machine) -> dict[str, Any]:
    """Return the node's KubeletConfiguration."""
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": True},
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "registerWithTaints": [OPERATOR_TAINT] if machine.name == OPERATOR_NODE else [],
        "authentication": {"x509": {"clientCAFile": f"{_PKI}/ca.crt"}},
        # The kubelet would spend a second making an RSA key of its own.
        "tlsCertFile": f"{_PKI}/server.crt",
        "tlsPrivateKeyFile": f"{_PKI}/server.key",
        "clusterDNS": [CONTROL_PLANE_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "staticPodPath": str(STATIC_PODS),
        "volumePluginDir": "/run/volume-plugins",
        # The host's cgroups, swap and disk are not the sandbox's to manage.
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "localStorageCapacityIsolation": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
        "makeIPTablesUtilChains": False,
    }


def pod_network(machine: Machine) -> dict[str, Any]:
    """Return the node's CNI configuration."""
    addresses = {"type": "host-local", "subnet": machine.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
    return {"cniVersion": "1.0.0", "name": "sandbox", "plugins": [{"type": "ptp", "ipam": addresses}]}


def kubeconfig(server: str, authority: Path, token: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": CONTEXT, "cluster": {"server": server, "certificate-authority": str(authority)}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": "admin", "namespace": "default"}}],
        "current-context": CONTEXT,
    }
