# One URL, tcp://kcoral-ray:8000, for the GPUs of a KubeRay cluster. Every pod runs our image, since
# every Ray node needs the package. The server and the nodes connect to each other on ephemeral
# ports, so a NetworkPolicy must leave all TCP ports open among these pods.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kcoral
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  autoscalerOptions:
    env:
      - &ray-auth {name: RAY_AUTH_MODE, value: token}
      - &ray-token
        name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: {name: kcoral-ray-token, key: token}
  headGroupSpec:
    rayStartParams:
      # No session runs here, beside the keys.
      num-cpus: "0"
    template:
      metadata:
        labels:
          app.kubernetes.io/component: kcoral-ray-server
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8001"
      spec:
        # The server is a Ray driver. A driver finds its node by looking for the raylet's process,
        # and then uses its sockets in /tmp/ray.
        shareProcessNamespace: true
        securityContext:
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          # KubeRay starts Ray in the first container.
          - name: ray
            image: &image kcoral-jupyter:0.3.0
            env: [*ray-auth, *ray-token]
            resources:
              limits: {cpu: "2", memory: 4Gi}
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - &ray-sockets {name: ray-logs, mountPath: /tmp/ray}
          # This exits if Ray is not up yet, and is restarted.
          - name: server
            image: *image
            args:
              - kcoral-jupyter
              - server
              - --ray=$(POD_IP):6379
              - --host=0.0.0.0
              - --port=8000
              - --metrics-port=8001
              - --workers-per-gpu=3
              # One for each worker group: its accelerator label, and a pod's GPUs.
              - --scale-to=L4=1
              - --idle-timeout=1h
            env:
              - *ray-auth
              - *ray-token
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            ports:
              - {name: kcoral, containerPort: 8000}
              - {name: http, containerPort: 8001}
            resources:
              requests: {cpu: "1", memory: 2Gi}
            startupProbe:
              httpGet: &health {path: /healthz, port: http}
              periodSeconds: 2
              failureThreshold: 150
            livenessProbe:
              httpGet: *health
              timeoutSeconds: 5
              failureThreshold: 12
            securityContext: *unprivileged
            volumeMounts:
              - *ray-sockets
              - {name: home, mountPath: /var/lib/kcoral}
              - {name: keys, mountPath: /var/lib/kcoral/server, readOnly: true}
        volumes:
          # KubeRay gives its autoscaler the volume of this name.
          - name: ray-logs
            emptyDir: {}
          - name: home
            emptyDir: {}
          - name: keys
            secret: {secretName: kcoral-keys, defaultMode: 0440}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      # The autoscaler reads labels only here, and adds a pod for a --gpu-shape only if it has this.
      labels:
        ray.io/accelerator-type: L4
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            # The default profiles forbid bubblewrap's namespaces and mounts, and a node with no
            # sandbox runs no token's session.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          containers:
            - name: ray
              image: *image
              env: [*ray-auth, *ray-token, {name: RAY_worker_niceness, value: "0"}]
              resources:
                limits:
                  cpu: "4"
                  memory: 16Gi
                  nvidia.com/gpu: 1
              securityContext: *unprivileged
---
apiVersion: v1
kind: Service
metadata:
  name: kcoral-ray
spec:
  selector:
    app.kubernetes.io/component: kcoral-ray-server
  # There is no other server to turn to, and a notebook that is refused gives its session up.
  publishNotReadyAddresses: true
  ports:
    - {name: kcoral, port: 8000, targetPort: kcoral}
