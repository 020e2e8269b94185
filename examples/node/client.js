// A gRPC client that uses only the .proto files. With `lossd serve` running: npm install && npm start
// $LOSSD_ADDRESS names another server. This example uses no TLS, so set $LOSSD_TOKEN only on loopback.

import { join } from "node:path";
import { Readable } from "node:stream";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const CHUNK_BYTES = 1 << 20;

const schema = protoLoader.loadSync("lossd/v1/service.proto", {
  includeDirs: [join(import.meta.dirname, "../../protos")],
  longs: Number,
});
const { LossService } = grpc.loadPackageDefinition(schema).lossd.v1;
const client = new LossService(process.env.LOSSD_ADDRESS ?? "localhost:50051", grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
if (process.env.LOSSD_TOKEN) metadata.set("authorization", `Bearer ${process.env.LOSSD_TOKEN}`);

// Tensors are little-endian and row-major, as typed arrays are on every common machine.
const toBuffer = (values) => Buffer.from(values.buffer);
const copyToAlignedBuffer = (bytes) => new Uint8Array(bytes).buffer; // A Buffer may be unaligned.

// A batch that fits in one message: each tensor carries its bytes.
async function evaluateUnary() {
  const scores = Float64Array.of(3.2, 5.1, -1.7, 1.3, 4.9, 2.0, 2.2, 2.5, -3.1);
  const request = {
    scores: { dtype: "DTYPE_FLOAT64", shape: [3, 3], data: toBuffer(scores) },
    labels: { dtype: "DTYPE_INT32", shape: [3], data: toBuffer(Int32Array.of(0, 1, 2)) },
    loss: "svm",
    reduction: "sum",
    gradient: true,
  };
  const response = await promisify(client.evaluate).call(client, request, metadata);
  const dzdx = new Float64Array(copyToAlignedBuffer(response.dzdx.data));
  return { loss: response.loss, shape: response.dzdx.shape, dzdx: [...dzdx] };
}

// A batch of any size: a header, then the bytes of the tensors that have no `data`.
// The response has the same form.
async function evaluateStreamed(rowCount, classCount) {
  const scores = new Float32Array(rowCount * classCount);
  const labels = Int32Array.from({ length: rowCount }, (_, row) => row % classCount);
  const header = {
    scores: { dtype: "DTYPE_FLOAT32", shape: [rowCount, classCount] },
    labels: { dtype: "DTYPE_INT32", shape: [rowCount] },
    gradient: true,
  };
  function* generateRequests() {
    yield { header };
    for (const bytes of [toBuffer(scores), toBuffer(labels)]) {
      for (let offset = 0; offset < bytes.length; offset += CHUNK_BYTES) {
        yield { chunk: bytes.subarray(offset, offset + CHUNK_BYTES) };
      }
    }
  }
  const call = client.evaluateStream(metadata);
  Readable.from(generateRequests()).pipe(call);

  const messages = await call.toArray();
  const response = messages.find((message) => message.header).header;
  const chunks = messages.filter((message) => message.chunk).map((message) => message.chunk);
  const dzdx = new Float32Array(copyToAlignedBuffer(Buffer.concat(chunks)));
  return { loss: response.loss, shape: response.dzdx.shape, first: dzdx[0], last: dzdx.at(-1) };
}

try {
  console.log(JSON.stringify({ unary: await evaluateUnary(), streamed: await evaluateStreamed(4096, 1000) }));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
