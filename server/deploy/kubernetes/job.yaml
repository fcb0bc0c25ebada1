# Run a notebook on a node with no GPU. Its %%kcoral cells run on the server at KCORAL_URL.
apiVersion: batch/v1
kind: Job
metadata:
  name: kcoral-notebook
spec:
  # A retry would run cells twice.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: NotIn, values: ["true"]}
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: notebook
          image: kcoral-jupyter:0.3.0
          args: [papermill, --log-output, --no-progress-bar, /input/notebook.ipynb, executed.ipynb]
          env:
            - name: KCORAL_URL
              valueFrom:
                configMapKeyRef: {name: kcoral-notebook, key: url}
            - name: KCORAL_TOKEN
              valueFrom:
                secretKeyRef: {name: kcoral-token, key: token}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: input, mountPath: /input, readOnly: true}
      volumes:
        - name: input
          configMap: {name: kcoral-notebook}
