apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: agent-reach-router}
  template:
    metadata:
      labels: {app: agent-reach-router}
    spec:
      automountServiceAccountToken: false
      # The pause below, router.stop_timeout_sec and the longest request to a target.
      terminationGracePeriodSeconds: 95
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
            matchLabels: {app: agent-reach-router}
      containers:
        - name: router
          image: agent-reach
          args: [serve, --config, /etc/agent-reach/server.yaml, --only, router]
          envFrom:
            - secretRef: {name: tokens}
          env:
            - name: JOURNAL
              valueFrom:
                secretKeyRef: {name: journal, key: url}
          ports:
            - {name: http, containerPort: 8701}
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
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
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
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: agent-reach-router}
  ports:
    - {name: http, port: 8701, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: agent-reach-router}
