# kubectl create secret generic fedcams-node-kit --from-file=kits/a
# The claim fedcams-node-files must exist, with the site's data and code.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: fedcams-node}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
# A Job, because a Deployment would also restart after a permanent error.
apiVersion: batch/v1
kind: Job
metadata: {name: fedcams-node}
spec:
  backoffLimit: 1000
  podReplacementPolicy: Failed # Two pods must not share /state.
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [2, 78]}}
  template:
    metadata: {labels: {app: fedcams-node}}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node
          image: fedcams-node:cuda # Replace with your registry's.
          args: [--stay] # And the site's settings, such as data.path=patients.csv.
          # A node reconnects by itself, so a stalled run is no reason for a liveness probe.
          readinessProbe:
            exec: {command: [fedcams, status, /state]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {nvidia.com/gpu: 1} # Remove for fedcams-node:cpu.
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kit, mountPath: /kit, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: files, mountPath: /files, readOnly: true}
      volumes:
        - {name: kit, secret: {secretName: fedcams-node-kit, defaultMode: 288}} # Mode 0440.
        - {name: state, persistentVolumeClaim: {claimName: fedcams-node}}
        - {name: tmp, emptyDir: {}}
        - {name: files, persistentVolumeClaim: {claimName: fedcams-node-files, readOnly: true}}
