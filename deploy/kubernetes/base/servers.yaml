# A StatefulSet, since a pod's name is its server's name, by which the proxy finds a lease.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: telegpu
spec:
  # Each needs its line in haproxy.cfg.
  replicas: 3
  serviceName: telegpu-servers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: telegpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: telegpu}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7172"
    spec:
      # drain_time, save_time, and some more for the workers to leave.
      terminationGracePeriodSeconds: 640
      automountServiceAccountToken: false
      # They would be variables named TELEGPU_*, as the server's settings are.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: telegpu}
      containers:
        - name: telegpud
          image: telegpu
          env:
            - {name: TELEGPU_CONFIG, value: /config/telegpud.toml}
          ports:
            - {name: grpc, containerPort: 7171}
            - {name: http, containerPort: 7172}
          resources:
            # The arenas, shared regions and parked tensors count as memory. A CPU limit would stall threads that poll.
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          # It is ready once every device has passed real work, and the models are warm.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          # Not /readyz: the server replaces a dead worker by itself.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders, since a file that is mounted alone is never updated.
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: users, mountPath: /secrets/users, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: telegpu}
        - name: users
          secret: {secretName: telegpu-users, defaultMode: 0440}
        - name: tls
          secret: {secretName: telegpu-tls, defaultMode: 0440}
        # To serve models, put a claim here that every pod can read.
        - name: models
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
  # Each server's leases follow its pod to any node. A claim must hold a whole card, and the leases that are parked.
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 300Gi}
---
# Gives each pod a name in DNS. Clients use the proxy's service.
apiVersion: v1
kind: Service
metadata:
  name: telegpu-servers
spec:
  clusterIP: None
  # A server that drains still has leases.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: telegpu}
  ports:
    - {name: grpc, port: 7171}
    - {name: http, port: 7172}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: telegpu
spec:
  maxUnavailable: 1
  # A pod with a dead card must not keep its node from being repaired.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: telegpu}
