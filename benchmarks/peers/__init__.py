"""recaption beside OpenVINO GenAI and llama.cpp. See `python -m benchmarks.peers --help`."""
