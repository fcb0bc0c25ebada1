# A server on each GPU node, at tcp://NODE:8000. There is no Service: a session lives in one server,
# and a notebook that reconnects must come back to that one.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kcoral-server
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kcoral-server
  # Replacing a pod ends its sessions, so the operator chooses when.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8001"
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      # How long running cells have to finish.
      terminationGracePeriodSeconds: 3600
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # The default profiles forbid bubblewrap's namespaces and mounts, and with no sandbox
        # the server refuses every token.
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: Unconfined}
      containers:
        - name: server
          image: kcoral-jupyter:0.3.0
          args:
            - kcoral-jupyter
            - server
            - --device=gpu
            - --host=0.0.0.0
            - --port=8000
            - --metrics-port=8001
            - --workers-per-gpu=3
            - --idle-timeout=1h
          ports:
            - {name: kcoral, containerPort: 8000, hostPort: 8000}
            - {name: http, containerPort: 8001}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits:
              nvidia.com/gpu: 1
          startupProbe:
            httpGet: &health {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: *health
            timeoutSeconds: 5
          # A restart ends every session, so a busy node gets two minutes to answer.
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 12
            terminationGracePeriodSeconds: 30
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/kcoral}
            # With a subPath, new and revoked tokens would never arrive.
            - {name: keys, mountPath: /var/lib/kcoral/server, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: home
          emptyDir: {}
        - name: keys
          secret: {secretName: kcoral-keys, defaultMode: 0440}
        - name: shm
          emptyDir: {medium: Memory}
