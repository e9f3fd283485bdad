// An independent MLLP receiver, on loopback: prints its port, then each message's type and OBX-5, and acknowledges it.
import net from 'node:net';
import { Hl7Connection } from '@medplum/hl7';

const server = net.createServer((socket) => {
  const connection = new Hl7Connection(socket);
  connection.addEventListener('message', ({ message }) => {
    if (!process.argv.includes('--quiet')) console.log(message.getSegment('MSH').getField(9).toString(), message.getSegment('OBX')?.getField(5).toString());
    connection.send(message.buildAck());
  });
});
server.listen(0, '127.0.0.1', () => console.log(server.address().port));
