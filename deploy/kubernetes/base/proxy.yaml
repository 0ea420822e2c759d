apiVersion: apps/v1
kind: Deployment
metadata:
  name: telegpu-proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: telegpu-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: telegpu-proxy}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        fsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: telegpu-proxy}
      containers:
        - name: haproxy
          image: haproxy:3.2
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            # In full, since HAProxy's resolver tries no search domains.
            - {name: SERVER_0, value: "telegpu-0.telegpu-servers.$(NAMESPACE).svc.cluster.local:7171"}
            - {name: SERVER_1, value: "telegpu-1.telegpu-servers.$(NAMESPACE).svc.cluster.local:7171"}
            - {name: SERVER_2, value: "telegpu-2.telegpu-servers.$(NAMESPACE).svc.cluster.local:7171"}
            - {name: PROXY_NAME, value: telegpu}
            - {name: PROXY_SECRETS, value: /secrets}
            - {name: PROXY_HTTP, value: ":7173"}
          ports:
            - {name: grpc, containerPort: 7171}
            - {name: http, containerPort: 7173}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          lifecycle:
            # It takes connections until the service has stopped sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
            - {name: tls, mountPath: /secrets, readOnly: true}
            - {name: run, mountPath: /run/haproxy}
      volumes:
        - name: config
          configMap: {name: telegpu-proxy}
        - name: tls
          secret:
            secretName: telegpu-tls
            defaultMode: 0440
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: server.pem, path: proxy.pem}
              - {key: server-key.pem, path: proxy.pem.key}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: telegpu
spec:
  selector: {app.kubernetes.io/name: telegpu-proxy}
  ports:
    - {name: grpc, port: 7171}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: telegpu-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: telegpu-proxy}
