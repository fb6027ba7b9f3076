# An image that stands in for tensorflow/serving. It has not been built or run.
# Build it at the top of a checkout: docker build -f examples/deploy/Dockerfile -t tf-mkl-passes .
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/venv && TF_MKL_STRICT_BUILD=1 /opt/venv/bin/pip install "/source[serve]"

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
# A container is reached from outside, so it listens on every address.
RUN printf '#!/bin/sh\nexec /opt/venv/bin/tf-mkl-passes serve --host=0.0.0.0 "$@"\n' \
      > /usr/bin/tensorflow_model_server && chmod +x /usr/bin/tensorflow_model_server
ENV MODEL_NAME=model MODEL_BASE_PATH=/models
USER 1000
EXPOSE 8500 8501
ENTRYPOINT ["/bin/sh", "-c", "exec tensorflow_model_server --port=8500 --rest_api_port=8501 \
--model_name=\"$MODEL_NAME\" --model_base_path=\"$MODEL_BASE_PATH/$MODEL_NAME\" \"$@\"", "--"]
