"""A real Kubernetes control plane on loopback, with made-up nodes. It has no kubelet, so nothing ever runs."""

import contextlib
import json
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request

import yaml

from ports import free_port
from recipes import program

_PATIENCE = 120
_CONTROLLERS = ("resourceclaim", "garbage-collector", "deployment", "replicaset")
_DEVICES = "/apis/resource.k8s.io/v1"
IMEX_CHANNEL = "compute-domain-default-channel.nvidia.com"
# By device class.
_DRIVERS = {
    "gpu.nvidia.com": "gpu.nvidia.com",
    "mrdma.google.com": "dra.net",
    IMEX_CHANNEL: "compute-domain.nvidia.com",
}
_RUNNING = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


class ControlPlane:
    def __init__(self, folder):
        self._folder, self._token, self._processes = folder, secrets.token_hex(16), {}
        self.url = f"https://127.0.0.1:{free_port()}"
        self._certificate, self._key = folder / "server.crt", folder / "server.key"

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start_all()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _start(self, name, *flags):
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen([program(name), *flags], env={}, stdout=log, stderr=log)

    def _start_all(self):
        subprocess.run(
            [
                *(program("openssl"), "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test"),
                *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"),
                *("-keyout", self._key, "-out", self._certificate),
            ],
            capture_output=True,
            check=True,
        )
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        (self._folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig("admin", self._token)
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            f"--data-dir={self._folder}/etcd",
            *(f"--{name}={etcd}" for name in ("listen-client-urls", "advertise-client-urls")),
            *(f"--{name}={peer}" for name in ("listen-peer-urls", "initial-advertise-peer-urls")),
            f"--initial-cluster=default={peer}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={self.url.rpartition(':')[2]}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={self._folder}/tokens",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self._certificate}",
            f"--service-account-signing-key-file={self._key}",
            "--service-cluster-ip-range=10.96.0.0/24,fd96::/112",  # Only ever written into objects.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        self.wait_for(self._is_ready)
        scheduling = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig)},
            "podMaxBackoffSeconds": 1,  # A pod that waited for its predecessor would otherwise sit out up to 10.
        }
        (self._folder / "scheduler.yaml").write_text(yaml.safe_dump(scheduling))
        alone = ("--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", *alone, f"--config={self._folder}/scheduler.yaml")
        controllers = "--controllers=" + ",".join(f"{name}-controller" for name in _CONTROLLERS)
        self._start(
            "kube-controller-manager", *alone, controllers, f"--kubeconfig={self.kubeconfig}", "--kube-api-qps=200"
        )
        for name, driver in _DRIVERS.items():
            spec = {"selectors": [{"cel": {"expression": f'device.driver == "{driver}"'}}]}
            self.call("POST", f"{_DEVICES}/deviceclasses", {"metadata": {"name": name}, "spec": spec})

    def define(self, definition):
        """Adds a kind of custom resource."""
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.call("POST", definitions, definition)

        def is_established():  # `kubectl wait` fails if it comes before the first condition.
            conditions = self.call("GET", f"{definitions}/{definition['metadata']['name']}")["status"]["conditions"]
            return any((each["type"], each["status"]) == ("Established", "True") for each in conditions or ())

        self.wait_for(is_established)

    def _is_ready(self):
        with contextlib.suppress(OSError, AssertionError):
            return self.call("GET", "/readyz") == "ok"

    def write_kubeconfig(self, user, token):
        path = self._folder / f"{user}.kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self._certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path.write_text(yaml.safe_dump(config))
        return path

    def wait_for(self, condition, describe=lambda: ""):
        end = time.monotonic() + _PATIENCE
        while not (result := condition()):
            for name, process in self._processes.items():
                assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-3000:]
            assert time.monotonic() < end, f"the condition never came true: {describe()}"
            time.sleep(0.1)
        return result

    def call(self, method, path, body=None):
        """What has just been deleted gives None."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with self._opener.open(request, timeout=_PATIENCE) as reply:
                return json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read().decode()
        except urllib.error.HTTPError as error:
            assert error.code == 404 and method in ("PATCH", "DELETE"), error.read().decode()

    def kubectl(self, *arguments, text=None):
        command = [program("kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._folder}/cache"]
        return subprocess.run([*command, *arguments], input=text, env={}, capture_output=True, text=True, check=False)


class Cluster:
    """One test's namespace and nodes."""

    def __init__(self, plane):
        self.plane, self.namespace, self._nodes = plane, f"test-{secrets.token_hex(4)}", 0
        self._core = f"/api/v1/namespaces/{self.namespace}"
        self._apps = f"/apis/apps/v1/namespaces/{self.namespace}"
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        plane.call("POST", f"{self._core}/serviceaccounts", {"metadata": {"name": "default"}})

    def close(self):
        for path in (f"{self._apps}/deployments", f"{self._apps}/replicasets", f"{self._core}/pods"):
            self.plane.call("DELETE", path, {"gracePeriodSeconds": 0})
        for path in ("/api/v1/nodes", f"{_DEVICES}/resourceslices"):
            self.plane.call("DELETE", path)

    def add_node(self, resources=None, labels=None, gpu_taint=True, other_taints=()):
        self._nodes += 1
        name = f"{self.namespace}-{self._nodes}"
        capacity = {"cpu": "192", "memory": "2000Gi", "ephemeral-storage": "1000Gi", "pods": "110", **(resources or {})}
        taints = [("nvidia.com/gpu", "present")] * gpu_taint + [*other_taints]
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
            "spec": {"taints": [{"key": key, "value": value, "effect": "NoSchedule"} for key, value in taints]},
            "status": {"capacity": capacity, "allocatable": capacity},
        }
        self.plane.call("POST", "/api/v1/nodes", node)
        return name

    def add_devices(self, node, device_class, roots):
        """One device on each of the PCIe roots, whose name ends in that root."""
        devices = [
            {"name": f"device-{index}-{root}", "attributes": {"resource.kubernetes.io/pcieRoot": {"string": root}}}
            for index, root in enumerate(roots)
        ]
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": _DRIVERS[device_class], "nodeName": node, "pool": pool, "devices": devices}
        self.plane.call("POST", f"{_DEVICES}/resourceslices", {"metadata": {"generateName": node}, "spec": spec})

    def kubectl(self, *arguments, text=None):
        result = self.plane.kubectl(f"--namespace={self.namespace}", *arguments, text=text)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr  # Warnings count too.
        return result.stdout

    def apply(self, text, *flags):
        return self.kubectl("apply", "--validate=strict", *flags, "-f", "-", text=text)

    def pods(self):
        return self.plane.call("GET", f"{self._core}/pods")["items"]

    def devices_of(self, pod):
        """Each request of the pod's claim, with a device that the scheduler gave for it."""
        (status,) = pod["status"]["resourceClaimStatuses"]
        claim = self.plane.call(
            "GET", f"{_DEVICES}/namespaces/{self.namespace}/resourceclaims/{status['resourceClaimName']}"
        )
        return [
            (each["request"], (each["pool"], each["device"]))
            for each in claim["status"]["allocation"]["devices"]["results"]
        ]

    def delete_pod(self, pod, **options):
        self.plane.call("DELETE", f"{self._core}/pods/{pod['metadata']['name']}", options or None)

    def set_status(self, pod, status):
        self.plane.call("PATCH", f"{self._core}/pods/{pod['metadata']['name']}/status", {"status": status})

    def act_as_kubelets(self):
        """Reports pods on a node as ready, and those that were told to end as gone."""
        pods = self.pods()
        for pod in pods:
            if "deletionTimestamp" in pod["metadata"]:
                self.delete_pod(pod, gracePeriodSeconds=0)
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                self.set_status(pod, _RUNNING)
        return pods

    def reasons_for_pending(self):
        conditions = [each for pod in self.act_as_kubelets() for each in pod["status"].get("conditions", ())]
        return [each["message"] for each in conditions if each.get("reason") == "Unschedulable"]

    def scheduled(self):
        """Waits until every pod has a node, and returns them."""
        self.plane.wait_for(lambda: all("nodeName" in pod["spec"] for pod in self.pods()), self.reasons_for_pending)
        return self.pods()

    def rolled_out(self):
        """Waits until every Deployment has just its wanted pods, up to date and ready, and returns them."""

        def settled():
            deployments = self.plane.call("GET", f"{self._apps}/deployments")["items"]
            pods = self.act_as_kubelets()
            for each in deployments:
                counts = {each["status"].get(name) for name in ("replicas", "updatedReplicas", "readyReplicas")}
                if each["status"].get("observedGeneration") != each["metadata"]["generation"]:
                    return None
                if counts != {each["spec"]["replicas"]}:
                    return None
            running = [
                pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"] for pod in pods
            ]
            return running == [True] * sum(each["spec"]["replicas"] for each in deployments) and pods

        return self.plane.wait_for(settled, self.reasons_for_pending)
