//! Writes a job's output as JSON lines, for `hansa logs --json`.

use std::io::{self, Write};

use hansa_model::{JobId, OutputStream};
use hansa_views::OutputChunk;

pub struct JsonOutputWriter<W> {
    writer: W,
    chunk: OutputChunk,
    /// Bytes of an incomplete UTF-8 sequence.
    pending: Vec<u8>,
}

impl<W: Write> JsonOutputWriter<W> {
    pub fn new(writer: W, job: &JobId, output_stream: OutputStream) -> Self {
        let channel =
            if output_stream == OutputStream::Stdout { "stdout" } else { "stderr" }.into();
        let chunk = OutputChunk { job: job.to_string(), channel, text: String::new() };
        Self { writer, chunk, pending: Vec::new() }
    }

    pub fn flush_pending(mut self) -> io::Result<()> {
        self.write_chunk(self.pending.len())
    }

    fn write_chunk(&mut self, length: usize) -> io::Result<()> {
        if length == 0 {
            return Ok(());
        }
        self.chunk.text = String::from_utf8_lossy(&self.pending[..length]).into_owned();
        self.pending.drain(..length);
        serde_json::to_writer(&mut self.writer, &self.chunk)?;
        writeln!(self.writer)
    }
}

impl<W: Write> Write for JsonOutputWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend(bytes);
        let incomplete_length =
            self.pending.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        self.write_chunk(self.pending.len() - incomplete_length).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_do_not_split_utf8_characters() {
        let job = JobId {
            site: "a".parse().unwrap(),
            number: hansa_model::JobNumber(1),
            kind: hansa_model::JobIdKind::Job,
        };
        let mut output = Vec::new();
        let mut writer = JsonOutputWriter::new(&mut output, &job, OutputStream::Stdout);
        for byte in "ž€\n".bytes().chain([0xe2]) {
            writer.write_all(&[byte]).unwrap();
        }
        writer.flush_pending().unwrap();
        let lines = serde_json::Deserializer::from_slice(&output).into_iter::<OutputChunk>();
        assert_eq!(lines.map(|chunk| chunk.unwrap().text).collect::<String>(), "ž€\n\u{fffd}");
    }
}
