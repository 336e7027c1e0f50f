"""Invoices with a scan each, and a model that can read a field only from the scan's own bytes."""

import base64
import io
import json
import re
from pathlib import Path

from PIL import Image
from pypdf import PdfWriter

from tests.support.server import Say

RULE = "Write dates as YYYY-MM-DD."
IMAGE_TOKENS = 1600


def png(number, size=(40, 30), kind="PNG"):
    Image.new("RGB", size, (number % 256, number // 256, 0)).save(saved := io.BytesIO(), kind)
    return saved.getvalue()


def pdf(pages=1):
    writer = PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(200, 200)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def invoice(number):
    items = [{"name": f"part {number}-{line}", "price": number + line + 0.5} for line in range(2)]
    order = {"order": f"PO-{number}"} if number % 3 == 0 else {}
    return {"vendor": {"name": f"Vendor {number}"}, "date": f"2026-03-{number % 28 + 1:02}", "items": items} | order


def write_invoices(count):
    Path("scans").mkdir()
    with Path("invoices.jsonl").open("w") as file:
        for number in range(count):
            Path(f"scans/{number}.png").write_bytes(png(number))
            row = {"id": number, "subject": "Invoice", "body": "See the scan.", "scan": f"scans/{number}.png"}
            print(json.dumps(row | {"expected": invoice(number)}), file=file)
    return "invoices.jsonl"


def images_in(request):
    blocks = [block for m in request.body["messages"] if isinstance(m["content"], list) for block in m["content"]]
    return [base64.b64decode(block["source"]["data"]) for block in blocks if block["type"] == "image"]


def reader(request):
    if request.role == "critic":
        return {"gradient": RULE, "done": not re.search(r"date: expected", request.input)}
    if request.role == "applier":
        text = re.search(r"<text>\n(.*?)\n</text>", request.input, re.DOTALL)[1]
        return {"new_text": f"{text} {RULE}", "summary": "Dates"}
    red, green, _ = Image.open(io.BytesIO(images_in(request)[-1])).getpixel((0, 0))
    answer = invoice(red + 256 * green)
    answer["items"].reverse()
    answer["date"] = answer["date"] if RULE in request.system else "March"
    return Say(json.dumps(answer), usage=(IMAGE_TOKENS + len(request.text) // 4, 0, 0, 60))
