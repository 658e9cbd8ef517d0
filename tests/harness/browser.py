"""Headless Chromium inside a sandbox, where it reaches nothing else, driven over its own pipe."""

import base64
import json
import os
from pathlib import Path
from typing import Any

from harness.cluster import Cluster
from harness.workspace import wait_for

OPTIONS = "--headless --no-sandbox --disable-gpu --no-proxy-server --hide-scrollbars"


class Browser:
    def __init__(self, cluster: Cluster) -> None:
        self.events: list[Any] = []
        self.count = 0
        self.unread = b""
        self.session: dict[str, str] = {}
        for name in ("orders", "answers"):
            os.mkfifo(cluster.path / name)
        pipes = "--remote-debugging-pipe 3<orders 4>answers"
        cluster.start(f"chromium {OPTIONS} --user-data-dir=profile {pipes}", "chromium")
        self.orders = os.open(cluster.path / "orders", os.O_WRONLY)
        self.answers = os.open(cluster.path / "answers", os.O_RDONLY)
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.resize(1280, 800)

    def call(self, method: str, **parameters: Any) -> Any:
        self.count += 1
        order = {"id": self.count, "method": method, "params": parameters, **self.session}
        os.write(self.orders, json.dumps(order).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                more = os.read(self.answers, 1 << 20)
                assert more, "Chromium has ended"
                self.unread += more
            text, _, self.unread = self.unread.partition(b"\0")
            message = json.loads(text)
            if message.get("id") == self.count:
                assert "error" not in message, message
                return message["result"]
            self.events.append(message)

    def seen(self, event: str) -> list[Any]:
        return [message["params"] for message in self.events if message.get("method") == event]

    def evaluate(self, script: str) -> Any:
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector: str) -> list[str]:
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return list(self.evaluate(f"{nodes}.map((node) => node.textContent)"))

    def wait(self, selector: str, text: str = "") -> None:
        wait_for(lambda: any(text in found for found in self.texts(selector)), f"{selector} {text}")

    def type(self, selector: str, text: str) -> None:
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        self.call("Input.insertText", text=text)

    def resize(self, width: int, height: int) -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def photograph(self, path: Path, scheme: str) -> None:
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
