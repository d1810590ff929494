"""Runs the MCP conformance suite's scenarios for tools against a router on loopback.

    python -m tests.router.api.conformance npx @modelcontextprotocol/conformance@0.2.0-alpha.12

The suite calls tools by fixed names, so an agent offers skills with those ids.
"""

import re
import subprocess
import sys
from typing import TypedDict

from agent_reach import Hop
from agent_reach.testing import Cluster

REVISIONS = ("2025-11-25", "2026-07-28")
SCENARIOS = "tools-|ping|server-initialize|dns-rebinding|http-header"
UNSUPPORTED = {"tools-call-with-logging", "tools-call-sampling"}

IMAGE = {"media_type": "image/png", "base64": "AAAA"}
AUDIO = {"media_type": "audio/wav", "base64": "AAAA"}
NOTES = {"name": "notes.txt", "media_type": "text/plain", "text": "Some notes"}
OUTPUTS = {
    "test_simple_text": "Some text",
    "test_image_content": {"text": "", "files": [IMAGE]},
    "test_audio_content": {"text": "", "files": [AUDIO]},
    "test_embedded_resource": {"text": "", "files": [NOTES]},
    "test_multiple_content_types": {"text": "Some text", "files": [IMAGE, NOTES]},
}


class Account(TypedDict):
    username: str
    email: str


def offer_skills(agent):
    for skill_id, output in OUTPUTS.items():
        agent.skill(skill_id=skill_id, input_schema={}, output_schema={})(giving(output))

    @agent.skill
    def test_error_handling() -> None:
        raise ValueError("on purpose")

    @agent.skill
    def test_elicitation(message: str, hop: Hop) -> Account:
        return hop.ask(message, returns=Account)

    @agent.skill
    def test_tool_with_progress(hop: Hop) -> str:
        for done in (0, 50, 100):
            hop.progress({"done": done, "of": 100})
        return "done"


def giving(output):
    return lambda payload: output


def main(suite):
    listed = subprocess.check_output([*suite, "list", "--server"], text=True)
    scenarios = re.findall(rf"- ((?:{SCENARIOS})\S*) \[(.*)\]", listed)
    runs = [(name, each) for name, known in scenarios for each in REVISIONS if each in known]
    failed = set()
    with Cluster() as cluster:
        offer_skills(cluster.agent())
        for name, revision in runs:
            options = ["--scenario", name, "--spec-version", revision]
            command = [*suite, "server", "--url", f"{cluster.router_url}/mcp", *options]
            passed = subprocess.run(command, capture_output=True).returncode == 0
            print(f"{name:32} {revision}  {'passed' if passed else 'failed'}", flush=True)
            failed |= set() if passed else {name}
    return 0 if failed == UNSUPPORTED else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
