FROM ubuntu:24.04
WORKDIR /app
COPY requests.txt access.log
