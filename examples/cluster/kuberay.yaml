# With the KubeRay operator installed: kubectl apply -f kuberay.yaml. Once the samplers are ready:
#   kubectl patch rayjob perstep --type merge -p '{"spec": {"suspend": false}}'
# It needs an image with Ray's own base and perstep's train and ray extras, and a ReadWriteMany claim named
# `perstep` that holds run.toml. Each sampler is a pod with a name of its own, because every one must
# be handed each adapter: a load balancer would reach only one. There are two here; list any more.
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  clusterIP: None
  selector: {app: vllm}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: vllm}
spec:
  serviceName: vllm
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: vllm}}
  template:
    metadata: {labels: {app: vllm}}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai
          args: [Qwen/Qwen3-8B, --logprobs-mode=processed_logprobs, --enable-lora, --max-lora-rank=16, --max-loras=4]
          env: [{name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1"}]
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          volumeMounts: [{name: shared, mountPath: /shared}]
      volumes: [{name: shared, persistentVolumeClaim: {claimName: perstep}}]
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: perstep}
spec:
  entrypoint: >-
    perstep train /shared/run.toml --out /shared/runs/a
    --set 'compute.sampler=["http://vllm-0.vllm:8000/v1", "http://vllm-1.vllm:8000/v1"]'
  suspend: true
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: your-registry/perstep
              resources: {limits: {cpu: 8, memory: 32Gi}}
              volumeMounts: [{name: shared, mountPath: /shared}]
          volumes: [{name: shared, persistentVolumeClaim: {claimName: perstep}}]
    workerGroupSpecs:
      - groupName: learners
        replicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: learner
                image: your-registry/perstep
                resources: {limits: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 8}}
                volumeMounts: [{name: shared, mountPath: /shared}]
            volumes: [{name: shared, persistentVolumeClaim: {claimName: perstep}}]
