apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: registry
spec:
  replicas: 2  # server.yaml names each of them
  serviceName: registry
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: agent-reach-registry}
  template:
    metadata:
      labels: {app: agent-reach-registry}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: agent-reach-registry}
      containers:
        - name: registry
          image: agent-reach
          args: [serve, --config, /etc/agent-reach/server.yaml, --only, registry]
          envFrom:
            - secretRef: {name: tokens}
          env:
            - {name: JOURNAL, value: sqlite}  # unused here, so the real URL stays with the routers
          ports:
            - {name: http, containerPort: 8700}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/agent-reach, readOnly: true}
            - {name: data, mountPath: /var/lib/agent-reach}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: settings}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: registry
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # clients fail over by themselves
  selector: {app: agent-reach-registry}
  ports:
    - {name: http, port: 8700, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: registry
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: agent-reach-registry}
