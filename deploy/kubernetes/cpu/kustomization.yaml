# The same, small and with no GPU, to try it out on a laptop's cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: servers.yaml
  - path: proxy.yaml
