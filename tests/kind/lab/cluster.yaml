# A cluster with a worker, made of the images that images.py assembles.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
  - role: worker
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    imageRepository: localhost
    etcd:
      local:
        imageTag: 3.5.0 # so that kubeadm passes only flags that Debian's etcd has
    # On a busy machine these two would lose their leases, and exit.
    controllerManager:
      extraArgs: {leader-elect: "false"}
    scheduler:
      extraArgs: {leader-elect: "false"}
  # No test looks up a Service by name, and conda-forge's CoreDNS is too old for kubeadm's Corefile.
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns]
