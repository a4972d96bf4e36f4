import json
import subprocess
import sys

import pytest

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_fault(rig, tmp_path, examples):
    server = rig(seats=16, max_items=8, engine={"max_model_len": 96}).run_in_background()
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed", "5"]
    command += ["--max-examples", str(examples), "--checks", CHECKS, "--phases", "examples,coverage,fuzzing"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for route in ("/rewrite", "/v1/completions", "/v1/chat/completions"):
        for status in ("200", "400"):
            assert server.metric("recaption_requests_total", route=route, status=status) > 10
    assert server.http.get("/health").status_code == 200


def test_every_example_in_the_document_works(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    bodies = {path: item["post"]["requestBody"] for path, item in paths.items() if "post" in item}
    assert len(bodies) == 3
    for path, body in bodies.items():
        for example in body["content"]["application/json"]["examples"].values():
            assert served.http.post(path, content=json.dumps(example["value"])).status_code == 200
