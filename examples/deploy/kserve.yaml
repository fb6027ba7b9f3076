# A KServe runtime for the image of the Dockerfile, and a service on it. Neither has been run.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tf-mkl-passes
spec:
  supportedModelFormats:
    - name: tensorflow
      version: "2"
  protocolVersions: [v1, grpc-v1]
  containers:
    - name: kserve-container
      image: registry.example.com/tf-mkl-passes  # wherever you have pushed it
      command: [/usr/bin/tensorflow_model_server]
      args:
        - --model_name={{.Name}}
        - --port=9000
        - --rest_api_port=8080
        - --model_base_path=/mnt/models
        - --rest_api_timeout_in_ms=60000
      resources:
        # A new version is tried in a second process, which needs memory of its own.
        requests: { cpu: "2", memory: 4Gi }
        limits: { cpu: "2", memory: 4Gi }
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: my-model
spec:
  predictor:
    model:
      modelFormat:
        name: tensorflow
      runtime: tf-mkl-passes
      storageUri: pvc://models/my-model  # a folder with a numbered folder for each version
