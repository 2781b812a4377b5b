"""Starts and stops the collector's gRPC server and what it rests on."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from joulemesh_collector.model.system import System, load_system
from joulemesh_collector.pipeline import factors
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.service.auth.access import Access, check_listener
from joulemesh_collector.service.auth.local_users import LocalUsers
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.grpc.gate import Gate
from joulemesh_collector.service.grpc.ingest import IngestService
from joulemesh_collector.service.grpc.peers import Peers, check_peers
from joulemesh_collector.service.grpc.runs import RunService
from joulemesh_collector.service.grpc.tls import server_credentials
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs import mirroring, pod_runs
from joulemesh_collector.service.jobs.background import in_background, repeat
from joulemesh_collector.service.jobs.monitor import Monitor
from joulemesh_collector.service.jobs.retaining import retain
from joulemesh_collector.service.jobs.settling import settle_runs
from joulemesh_collector.service.jobs.upkeep import keep_up
from joulemesh_collector.service.listening import explained, listening
from joulemesh_collector.store import Location
from joulemesh_collector.store.ownership import serving
from joulemesh_proto import transport
from joulemesh_proto.v1 import ingest_pb2_grpc, live_pb2_grpc, peers_pb2_grpc, runs_pb2_grpc

_SERVICES = ("joulemesh.v1.IngestService", "joulemesh.v1.RunService", "joulemesh.v1.LiveService")
_GRACE_S = 0.5


@asynccontextmanager
async def running_collector(config: CollectorConfig, location: Location) -> AsyncIterator[str]:
    """Serve while entered. Gives the address, which tells the port where 0 was asked for."""
    host, port = transport.split_address(config.listen)
    for address in filter(None, (config.listen, config.http)):
        check_listener(address, config)
    check_peers(config)
    pods = config.kubernetes
    api = pod_runs.connect(pods, peers=bool(config.peers)) if pods else None
    access = Access(config)
    tls = server_credentials(files) if (files := config.tls) else None
    system = load_system(Path(config.system).expanduser()) if config.system else System()
    system = factors.of_site(system)
    async with AsyncExitStack() as stack:
        writing = stack.enter_context(closing(StoreThread(location, "ingest")))
        if isinstance(location, Path):
            stack.enter_context(serving(location))
        marking = stack.enter_context(closing(StoreThread(location, "runs")))
        line = Line(marking.store)
        marking.store.set_system(system.to_json())
        if config.influxdb:
            mirroring.check(config.influxdb, location)

        users = LocalUsers(marking, line)
        gate = Gate(access, writing, users, by_user=access.goes_by_user(config.listen))
        server = grpc.aio.server(options=transport.SERVER_OPTIONS, interceptors=[gate])
        ingest = IngestService(writing, line)
        noting = marking
        if config.peers:  # Storing a tie must not hold up a run's edge.
            noting = stack.enter_context(closing(StoreThread(location, "ties")))
        peers = Peers(config, noting, line, ingest.flush)
        runs = stack.enter_context(closing(RunService(marking, line, peers.flush, system)))
        cursor = config.influxdb.cursor_file(location) if config.influxdb else None
        monitor = stack.enter_context(closing(Monitor(system, cursor, line, marking, ingest)))
        checks = health.aio.HealthServicer()
        ingest_pb2_grpc.add_IngestServiceServicer_to_server(ingest, server)
        runs_pb2_grpc.add_RunServiceServicer_to_server(runs, server)
        live_pb2_grpc.add_LiveServiceServicer_to_server(monitor, server)
        peers_pb2_grpc.add_PeerServiceServicer_to_server(peers, server)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for name in _SERVICES:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)

        port = _bind(server, host, port, tls)
        gate.address = host, port
        everywhere = host in ("0.0.0.0", "::")
        monitor.address = transport.join_address(socket.gethostname() if everywhere else host, port)
        await server.start()
        stack.push_async_callback(ingest.writer.settle)
        stack.push_async_callback(server.stop, _GRACE_S)
        stack.callback(ingest.end_streams)
        stack.push_async_callback(checks.enter_graceful_shutdown)
        wall = repeat(lambda: marking.call(line.note_wall, marking.store), 1.0, "noting the time")
        jobs = [gate.watch(), wall, peers.run()]
        jobs += keep_up(config, marking), retain(config, marking, line), settle_runs(marking, line)
        if config.influxdb:
            jobs.append(mirroring.keep_mirroring(config.influxdb, system, location))
        await stack.enter_async_context(in_background(*jobs))
        if pods and api:
            watching = pod_runs.watching(api, pods, location, line, runs, peers.flush)
            await stack.enter_async_context(watching)
        if config.http:
            from joulemesh_collector.service.http.api import make_app
            from joulemesh_collector.service.http.cluster_routes import ClusterRoutes
            from joulemesh_collector.service.http.run_routes import RunRoutes
            from joulemesh_collector.service.http.server import serving_http

            by_user = access.goes_by_user(config.http)
            routes = RunRoutes(runs, users if by_user else None, location, line)
            stack.callback(routes.close)
            app = make_app(ClusterRoutes(access, monitor, by_user=by_user), routes)
            await stack.enter_async_context(serving_http(app, config.http, config, access))
        yield transport.join_address(host, port)


def _bind(server: grpc.aio.Server, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
    address = transport.join_address(host, port)
    # gRPC does not say why it cannot bind, and is content with one of a name's addresses.
    with listening(host, port):
        pass
    with explained(host, port):
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
