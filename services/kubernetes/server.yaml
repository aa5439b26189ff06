# kubectl create secret generic fedcams-server-kit --from-file=kits/server
apiVersion: v1
kind: Service
metadata: {name: fedcams-server}
spec:
  type: LoadBalancer # The kit's host name must resolve to it. TLS ends in the pod.
  selector: {app: fedcams-server}
  ports: [{name: grpc, port: 9092}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: fedcams-server}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
# A Job, because a Deployment would also restart after a permanent error.
apiVersion: batch/v1
kind: Job
metadata: {name: fedcams-server}
spec:
  backoffLimit: 1000
  podReplacementPolicy: Failed # Two pods must not share /state.
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [2, 78]}}
  template:
    metadata: {labels: {app: fedcams-server}}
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
        - name: server
          image: fedcams-server:latest # Replace with your registry's.
          imagePullPolicy: IfNotPresent
          args: [--stay, rounds=20]
          ports: [{containerPort: 9092}]
          # Not `fedcams status`: sites must reach a server whose run has stalled.
          readinessProbe: {tcpSocket: {port: 9092}}
          resources: {requests: {cpu: "1", memory: 1Gi}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kit, mountPath: /kit, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: kit, secret: {secretName: fedcams-server-kit, defaultMode: 288}} # Mode 0440.
        - {name: state, persistentVolumeClaim: {claimName: fedcams-server}}
        - {name: tmp, emptyDir: {}}
