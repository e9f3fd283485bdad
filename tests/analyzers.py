"""A simulated analyzer behind each interface that gives out work. It shares no protocol code with the product."""

import queue
import re
import socket
from contextlib import ExitStack, closing, contextmanager

import hl7
import httpx
from hl7.client import MLLPClient
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message, parse_segment

from tests.builders import TROPONIN, dtm, message, obx, seg, troponin
from tests.processes import wait_for
from wardwire.api import Engine
from wardwire.engine.clock import FeedClock
from wardwire.engine.service import Service
from wardwire.engine.site import Site
from wardwire.engine.status import status
from wardwire.simulator import receivers
from wardwire.web.server import Ports, serving

ENQ, ACK, NAK, EOT = b"\x05", b"\x06", b"\x15", b"\x04"
TUBE = "TUBE7"


def reading(truth, factor):
    """It measures from 0.02 to 40 in the cup, and multiplies back by its own dilution."""
    return f">{40 * factor}" if truth > 40 * factor else f"<{0.02 * factor:g}" if truth < 0.02 * factor else f"{truth}"


def validated(raw):
    """hl7apy takes a second order for a prior result, and ORM's choice of segments for a sequence."""
    head, *orders = re.split("\r(?=ORC)", raw.decode().strip())
    if "ORM^O01" in head:
        segments = raw.decode().strip().split("\r")
        assert re.fullmatch("MSHPID(ORCOBR(NTE)*(OBX)?)+", "".join(it[:3] for it in segments))
        assert all(parse_segment(it, "2.5.1", validation_level=VALIDATION_LEVEL.STRICT).validate() for it in segments)
    else:
        assert all(parse_message(f"{head}\r{it}", VALIDATION_LEVEL.STRICT).validate() for it in orders)
    return hl7.parse(raw.decode())


def factor_in(raw):
    validated(raw)
    found = re.search(rb"\^1\^:\^(\d+)|DILUTION 1:(\d+)", raw)
    return int(found[1] or found[2]) if found else 1


def astm_frame(number, text, end=b"\x03"):
    body = b"%d%s%s" % (number % 8, text, end)
    return b"\x02%s%02X\r\n" % (body, sum(body) & 255)


class AstmPeer:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), 10)
        self.file = self.socket.makefile("rb")

    def close(self):
        self.file.close()
        self.socket.close()

    def say(self, data):
        self.socket.sendall(data)
        return self.file.read(1)

    def send(self, *records, hours=6):
        assert self.say(ENQ) == ACK
        for number, record in enumerate([f"H|\\^&|||AN1|||||||P|1|{dtm(hours)[:14]}", *records, "L|1|N"], 1):
            assert self.say(astm_frame(number, record.encode() + b"\r")) == ACK
        self.socket.sendall(EOT)

    def receive(self):
        assert self.file.read(1) == ENQ
        text, count = b"", 0
        while (first := self.say(ACK)) != EOT:
            frame, count = first + self.file.readline(), count + 1
            assert frame == astm_frame(count, frame[2:-5], frame[-5:-4])
            text += frame[2:-5]
        return [record.split("|") for record in text.decode().split("\r")[:-1]]


class Served:
    """`place` gives the factor for the first run. `report` gives that for a rerun, or None."""

    def __init__(self, stack, folder, settings):
        self.inbox = queue.Queue()
        address = stack.enter_context(receivers.lis(self.inbox.put))
        Site.create(folder, "UTC", is_test=True).close()
        with (folder / "wardwire.toml").open("a") as file:
            file.write(f"\n{settings.replace('ADDRESS', address)}\n")
        self.site = stack.enter_context(closing(Site.open(folder)))
        self.service = Service(self.site, FeedClock())
        self.ports = stack.enter_context(serving(self.service, Ports(0, 0)))
        self.mllp = stack.enter_context(MLLPClient("127.0.0.1", self.ports.mllp))

    def send(self, *messages):
        for raw in messages:
            reply = self.mllp.send_message(raw.decode())
            assert b"MSA|AA|" in reply
        return reply.strip(b"\x0b\x1c\r")

    def is_settled(self):
        return not (counts := status(self.site))["backlog"] and not counts["outbox_pending"]

    def pushed(self):
        wait_for(self.is_settled)
        return None if self.inbox.empty() else factor_in(self.inbox.get())


def result_for(value, hours):
    return troponin(hours, value, kind="ST", filler="F1", drawn=6)


class Push(Served):
    def place(self, *messages):
        self.send(*messages)
        return self.pushed() or 1

    def report(self, value, factor, hours):
        self.send(result_for(value, hours))
        return self.pushed()


class Law(Served):
    def ask(self, tube=TUBE):
        qpd = f"QPD|WOS^Work Order Step^IHELAW|Q1|{tube}"
        reply = hl7.parse(self.send(message("QBP^Q11^QBP_Q11", 6.1, qpd, "RCP|I||R", sender="AN1|LAB")).decode())
        assert (reply["MSH.F9.R1.C1"], reply["QAK.F1"], reply["QAK.F2"], str(reply.segment("QPD"))) == (
            "RSP",
            "Q1",
            "OK",
            qpd,
        )
        return self.inbox.get(timeout=10)

    def place(self, *messages):
        self.send(*messages)
        work = validated(raw := self.ask())
        assert (work["ORC.F1"], work["SAC.F3"], work["OBR.F2"]) == ("NW", TUBE, "P1")
        return factor_in(raw)

    def report(self, value, factor, hours):
        """LAB-29, which need not name the patient."""
        tube = ("SPM|1|||SER", f"SAC|||{TUBE}", seg("OBR", f2="P1", f4=TROPONIN), "ORC|SC")
        found = (obx(value, TROPONIN, "ng/mL", kind="ST", f19=dtm(hours)), f"TCD|{TROPONIN}|^1^:^{factor}")
        self.send(message("OUL^R22^OUL_R22", hours, *tube, *found, sender="AN1|LAB"))
        return self.pushed()


class Astm(Served):
    CODES = {"1": 1, "2": 5, "3": 10}

    def __init__(self, stack, *rest):
        super().__init__(stack, *rest)
        self.peer = stack.enter_context(closing(AstmPeer(self.ports.astm["AN1"])))

    def work(self):
        order = self.peer.receive()[2]
        assert (order[2], order[4][:-1]) == (TUBE, "^^^TNI^")
        return self.CODES[order[4][-1]]

    def place(self, *messages):
        self.send(*messages)
        self.peer.send(f"Q|1|^{TUBE}||ALL||||||||O", hours=6.1)
        return self.work()

    def report(self, value, factor, hours):
        code = next(code for code, it in self.CODES.items() if it == factor)
        self.peer.send(
            "P|1", f"O|1|{TUBE}||^^^TNI", f"R|1|^^^TNI^{code}|{value}|ng/mL||||F||||{dtm(hours)[:14]}", hours=hours
        )
        wait_for(lambda: not status(self.site)["backlog"])
        return None if self.is_settled() else self.work()


class Http(Served):
    def post(self, raw):
        answer = httpx.post(f"http://127.0.0.1:{self.ports.http}/dilution", content=raw).raise_for_status().json()
        return next((it["dilution"] for it in answer["orders"]), None)

    def place(self, *messages):
        return self.post(b"".join(messages))

    def report(self, value, factor, hours):
        return self.post(result_for(value, hours))


class Embedded:
    def __init__(self, stack, folder, settings):
        self.site = stack.enter_context(closing(Site.create(folder, "UTC", is_test=True)))
        self.engine = stack.enter_context(Engine(folder, clock="messages"))

    def place(self, *messages):
        self.engine.feed(b"".join(messages))
        return self.engine.orders(TUBE)[0]["dilution"]

    def report(self, value, factor, hours):
        return next((it.dilution for it in self.engine.feed(result_for(value, hours)).results), None)


LIS = '[lis]\naddress = "ADDRESS"\n'
INTERFACES = {
    "O33": (Push, LIS),
    "O33 cancel and new": (Push, LIS + 'change = "cancel_and_new"'),
    "O21": (Push, LIS + 'message = "OML^O21"'),
    "O21 cancel and new": (Push, LIS + 'message = "OML^O21"\nchange = "cancel_and_new"'),
    "ORM OBX": (Push, LIS + 'message = "ORM^O01"\ncarrier = "OBX"'),
    "ORM NTE": (Push, LIS + 'message = "ORM^O01"\ncarrier = "NTE"'),
    "LAW": (Law, '[analyzers.AN1]\nprotocol = "law"\naddress = "ADDRESS"\nfactors = [5, 10]\nwait_seconds = WAIT'),
    "ASTM": (
        Astm,
        '[analyzers.AN1]\nprotocol = "astm"\nport = 0\ntests = { "10839-9" = "TNI" }\nwait_seconds = WAIT\n'
        'dilution_codes = { 1 = "1", 5 = "2", 10 = "3" }',
    ),
    "HTTP": (Http, ""),
    "Python": (Embedded, ""),
}


@contextmanager
def bench(interface, folder, more_settings="", wait=10):
    kind, settings = INTERFACES[interface]
    with ExitStack() as stack:
        yield kind(stack, folder, f"{settings}\n{more_settings}".replace("WAIT", str(wait)))


def run_tube(analyzer, truth, *messages):
    """Each run's factor and reading, until no more work comes."""
    runs, factor = [], analyzer.place(*messages)
    while factor and len(runs) < 5:
        runs.append((factor, reading(truth, factor)))
        factor = analyzer.report(runs[-1][1], factor, 6.2 + len(runs) / 5)
    return runs
