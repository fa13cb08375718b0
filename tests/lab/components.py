"""Credentials, command lines and settings of the Kubernetes components, wherever they run."""

import json
import secrets

from tests.lab.tools import BUSYBOX, MINOR, run

SUBNET = "192.0.2"
# The API server sits on the first ClusterIP, so clients in pods need no kube-proxy.
API_ADDRESS = f"{SUBNET}.1"
PLUGIN_DIR = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"
MASTER_ROLE = "node-role.kubernetes.io/control-plane"

# Gives a pod without hostNetwork an address, and nothing to reach with it.
_CNI_PLUGIN = """#!/bin/sh
cat >/dev/null
[ "$CNI_COMMAND" != ADD ] || echo '{"cniVersion": "0.3.1",
  "interfaces": [{"name": "'"$CNI_IFNAME"'", "sandbox": "'"$CNI_NETNS"'"}],
  "ips": [{"version": "4", "address": "198.51.100.1/32", "interface": 0}]}'
"""


def make_credentials(folder, nodes):
    """Write tls.crt, tls.key, and a NAME.conf for admin, controller-manager and each node."""
    folder.mkdir(parents=True)
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-days", "30", "-subj", "/CN=lab"),
        *("-addext", f"subjectAltName=IP:{API_ADDRESS}"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    )
    users = {
        "admin": ("admin", "system:masters"),
        "controller-manager": ("system:kube-controller-manager", "none"),
        **{node: (f"system:node:{node}", "system:nodes") for node in nodes},
    }
    with (folder / "tokens.csv").open("w") as tokens:
        for name, (user, group) in users.items():
            token = secrets.token_hex(16)
            print(token, user, user, group, sep=",", file=tokens)
            (folder / f"{name}.conf").write_text(json.dumps(_kubeconfig(token)))


def _kubeconfig(token):
    # The certificate's path is relative, so it holds wherever the folder is mounted.
    cluster = {"server": f"https://{API_ADDRESS}:443", "certificate-authority": "tls.crt"}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    }


def api_server(credentials):
    return [
        *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--allow-privileged"),
        *(f"--advertise-address={API_ADDRESS}", "--secure-port=443"),
        f"--service-cluster-ip-range={SUBNET}.0/29",
        f"--tls-cert-file={credentials}/tls.crt",
        f"--tls-private-key-file={credentials}/tls.key",
        f"--token-auth-file={credentials}/tokens.csv",
        *("--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction"),
        f"--service-account-key-file={credentials}/tls.crt",
        f"--service-account-signing-key-file={credentials}/tls.key",
        *("--service-account-issuer=lab", "--kubelet-preferred-address-types=InternalIP"),
    ]


def scheduler(credentials):
    kubeconfig = f"--kubeconfig={credentials}/admin.conf"
    return ["kube-scheduler", kubeconfig, "--leader-elect=false", *_no_ports()]


def controller_manager(credentials):
    return [
        *("kube-controller-manager", f"--kubeconfig={credentials}/controller-manager.conf"),
        *("--use-service-account-credentials", f"--root-ca-file={credentials}/tls.crt"),
        f"--service-account-private-key-file={credentials}/tls.key",
        *("-v=2", *_no_ports()),
    ]


def _no_ports():
    return ["--secure-port=0", *(["--port=0"] if MINOR < 22 else [])]


def kubelet(credentials, name, address):
    """Its settings are among `node_files`."""
    return [
        *("kubelet", "--config=/etc/kubelet.json", f"--kubeconfig={credentials}/{name}.conf"),
        *(f"--node-ip={address}", "--housekeeping-interval=60s", "-v=2"),
        "--container-runtime-endpoint=unix:///run/containerd/containerd.sock",
        *(["--container-runtime=remote"] if MINOR < 24 else []),
    ]


def node_files(credentials, kubelet_settings):
    """What containerd and kubelet read, by path. Write each with mode 0755."""
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "volumePluginDir": PLUGIN_DIR,
        "tlsCertFile": f"{credentials}/tls.crt",
        "tlsPrivateKeyFile": f"{credentials}/tls.key",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "10Mi"},
        **({"failCgroupV1": False} if MINOR >= 31 else {}),
        **kubelet_settings,
    }
    network = {"cniVersion": "0.3.1", "name": "lab", "plugins": [{"type": "loopback"}]}
    return {
        "/etc/kubelet.json": json.dumps(settings),
        "/etc/cni/net.d/lab.conflist": json.dumps(network),
        "/opt/cni/bin/loopback": _CNI_PLUGIN,
        "/etc/containerd/config.toml": f"""version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX}"
restrict_oom_score_adj = true
disable_apparmor = true
""",
    }
