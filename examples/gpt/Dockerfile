# The example's training image. It needs nothing of rtj.
FROM python:3.13-slim
RUN pip install --no-cache-dir torch==2.13.0 numpy
COPY train.py /examples/gpt/train.py
