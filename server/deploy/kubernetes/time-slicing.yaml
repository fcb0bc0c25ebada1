# Settings for NVIDIA's device plugin, to be applied in its namespace. Each GPU is then advertised
# three times, so that a server can share one with two other pods. Slices do not divide its memory.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kcoral-time-slicing
data:
  three-slices: |
    version: v1
    sharing:
      timeSlicing:
        # Keep the name that the other manifests ask for.
        renameByDefault: false
        # Two slices may be one GPU, and give no more of its time.
        failRequestsGreaterThanOne: true
        resources:
          - name: nvidia.com/gpu
            replicas: 3
