apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: telegpu
spec:
  template:
    spec:
      tolerations: null
      containers:
        - name: telegpud
          env:
            - {name: TELEGPU_BACKEND, value: cpu}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {nvidia.com/gpu: null, memory: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
