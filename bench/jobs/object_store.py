"""A scan from moto's S3 server on loopback, which delays each request."""

import logging
import subprocess
import sys
import time

import zarr

from bench.harness.inputs import Input

DELAY = 0.03
# Both tools wait on the network, so both get many requests at once.
DASK_THREADS = 16
URL = "s3://bench/a.zarr"


def matrix(side):
    return Input((side, side), (min(side, 1024),) * 2)


def serve():
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def delayed(environment, respond):
        time.sleep(DELAY)
        return moto(environment, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


def tool(name, side, memory):
    import s3fs

    # The runner ends the server with the rest of this process's group.
    server = subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True)
    options = {
        "key": "bench",
        "secret": "bench",
        "endpoint_url": f"http://127.0.0.1:{int(server.stdout.readline())}",
    }
    s3fs.S3FileSystem(**options).mkdir("bench")
    x = matrix(side)
    stored = zarr.create_array(
        URL, shape=x.shape, dtype=x.dtype, chunks=x.chunks, compressors=None, storage_options=options
    )
    for box, block in x.blocks():
        stored[box] = block

    if name == "ooc":
        from ooc import compute, open

        return lambda: compute(open(URL, storage_options=options).sum(0), memory=memory)[0].ravel
    import dask.array as da

    return lambda: da.from_zarr(URL, storage_options=options).sum(0).compute(num_workers=DASK_THREADS).ravel


if __name__ == "__main__":
    serve()
