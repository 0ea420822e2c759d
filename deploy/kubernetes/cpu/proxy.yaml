apiVersion: apps/v1
kind: Deployment
metadata:
  name: telegpu-proxy
spec:
  template:
    spec:
      containers:
        - name: haproxy
          resources:
            requests: {cpu: 100m, memory: 128Mi}
