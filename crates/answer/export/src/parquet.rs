//! The tables as `FOLDER/TABLE/TRACE_ID.parquet`. Exporting a trace again replaces its files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, DictionaryArray, RecordBatch};
use arrow_schema::DataType;
use parquet::basic::{Compression, Encoding, GzipLevel};
use parquet::data_type::{self, ByteArray, ByteArrayType};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::parser::parse_message_type;
use stackloom_analysis::{Filter, Scope};
use stackloom_model::{Batch, Header, Trace};
use tempfile::TempPath;

use crate::Exporter;
use crate::tables::{Table, Tabulator};

/// Encoding takes as long as making the rows, so a thread of its own does it.
pub struct Parquet {
    tabulator: Tabulator,
    /// Each name starts with a dot, so queries pass over the file until it is whole and renamed.
    staged: Vec<(TempPath, PathBuf)>,
    rows: SyncSender<(Table, RecordBatch)>,
    encoder: Option<JoinHandle<Result<()>>>,
}

struct TableFile {
    writer: SerializedFileWriter<File>,
    path: PathBuf,
}

impl Parquet {
    pub fn new(folder: &Path, header: &Header, filter: &Filter, label: String) -> Result<Self> {
        let name = format!("{}.parquet", crate::trace_id(header, filter));
        let (mut files, mut staged) = (Vec::new(), Vec::new());
        for &table in Table::ALL {
            let folder = folder.join(table.name());
            let (file, temporary) = TableFile::new(table, &folder, &name)
                .with_context(|| format!("cannot write in {}", folder.display()))?;
            staged.push((temporary, file.path.clone()));
            files.push(file);
        }
        let mut tabulator = Tabulator::new(Table::ALL, header, filter);
        tabulator.label = label;
        let (rows, queue) = sync_channel(2);
        let encoder = std::thread::Builder::new().spawn(|| encode(files, queue))?;
        Ok(Self { tabulator, staged, rows, encoder: Some(encoder) })
    }
}

impl Exporter for Parquet {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        let mut ready = self.tabulator.feed(trace, batch, scope).into_iter();
        ready.try_for_each(|rows| self.rows.send(rows)).or_else(|_| join(self.encoder.take()))
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Result<()> {
        // If the encoder has gone, it tells why.
        let _ =
            self.tabulator.finish(trace, scope).into_iter().try_for_each(|it| self.rows.send(it));
        drop(self.rows);
        join(self.encoder)?;
        self.staged.into_iter().try_for_each(|(temporary, path)| Ok(temporary.persist(path)?))
    }
}

fn join(encoder: Option<JoinHandle<Result<()>>>) -> Result<()> {
    let outcome = encoder.and_then(|thread| thread.join().ok());
    outcome.unwrap_or_else(|| Err(anyhow!("the Parquet encoder has failed")))
}

/// `files` are by table.
fn encode(mut files: Vec<TableFile>, queue: Receiver<(Table, RecordBatch)>) -> Result<()> {
    let cannot_write = |file: &TableFile| format!("cannot write {}", file.path.display());
    for (table, rows) in queue {
        let file = &mut files[table as usize];
        file.write(&rows).with_context(|| cannot_write(file))?;
    }
    for file in &mut files {
        file.writer.finish().with_context(|| cannot_write(file))?;
    }
    Ok(())
}

impl TableFile {
    fn new(table: Table, folder: &Path, name: &str) -> Result<(Self, TempPath)> {
        fs::create_dir_all(folder)?;
        let (file, staged) = tempfile::NamedTempFile::new_in(folder)?.into_parts();
        // Every engine reads gzip without native code. Spark cannot load Snappy's decoder on a
        // machine that has both glibc and musl.
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::GZIP(GzipLevel::try_new(2)?))
            .set_statistics_enabled(EnabledStatistics::Chunk);
        let mut columns = String::new();
        for field in table.schema().fields() {
            let name = field.name();
            columns += &match field.data_type() {
                DataType::Int64 => format!("optional int64 {name};"),
                _ => format!("optional binary {name} (STRING);"),
            };
            // Hashes and the deltas of times are all but random.
            if name.ends_with("_ns") || name.ends_with("stack_id") {
                properties = properties
                    .set_column_compression(name.as_str().into(), Compression::UNCOMPRESSED);
            }
            if name.ends_with("_ns") {
                properties = properties
                    .set_column_dictionary_enabled(name.as_str().into(), false)
                    .set_column_encoding(name.as_str().into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema = parse_message_type(&format!("message {} {{ {columns} }}", table.name()))?;
        let writer =
            SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))?;
        Ok((Self { writer, path: folder.join(name) }, staged))
    }

    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut group = self.writer.next_row_group()?;
        for array in rows.columns() {
            let mut column = group.next_column()?.context("the file lacks a column")?;
            write_column(&mut column, array)?;
            column.close()?;
        }
        group.close()?;
        Ok(())
    }
}

fn write_column(column: &mut SerializedColumnWriter, array: &dyn Array) -> Result<()> {
    let present: Vec<i16> = match array.nulls() {
        Some(nulls) => nulls.iter().map(i16::from).collect(),
        None => vec![1; array.len()],
    };
    if let Some(texts) = array.as_dictionary_opt::<Int32Type>() {
        write_texts(column, texts, &present)?;
    } else {
        let values: Vec<_> = array.as_primitive::<Int64Type>().iter().flatten().collect();
        column.typed::<data_type::Int64Type>().write_batch(&values, Some(&present), None)?;
    }
    Ok(())
}

fn write_texts(
    column: &mut SerializedColumnWriter,
    texts: &DictionaryArray<Int32Type>,
    present: &[i16],
) -> Result<()> {
    const STEP: usize = 1024;
    let known: Vec<_> =
        texts.values().as_string::<i32>().iter().flatten().map(ByteArray::from).collect();
    // Each copy of a text counts a reference, so one that is in its place already stays there.
    let (mut values, mut placed) = (vec![ByteArray::new(); STEP], [usize::MAX; STEP]);
    for (present, keys) in present.chunks(STEP).zip(texts.keys().values().chunks(STEP)) {
        let mut count = 0;
        for (_, &key) in present.iter().zip(keys).filter(|row| *row.0 == 1) {
            if std::mem::replace(&mut placed[count], key as usize) != key as usize {
                values[count] = known[key as usize].clone();
            }
            count += 1;
        }
        column.typed::<ByteArrayType>().write_batch(&values[..count], Some(present), None)?;
    }
    Ok(())
}
