# Hands this config to deploy/kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: telegpu-proxy
    files: [haproxy.cfg]
