//! The tables as `FOLDER/TABLE/TRACE_ID.parquet`. Exporting a trace again replaces its files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use parquet::basic::Encoding;
use parquet::data_type::{self, ByteArray, ByteArrayType};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::parser::parse_message_type;
use stackloom_analysis::{Filter, Scope};
use stackloom_model::{Batch, Header, Trace};
use tempfile::TempPath;

use crate::Exporter;
use crate::tables::{Table, Tabulator};

pub struct Parquet {
    tabulator: Tabulator,
    /// By table.
    files: Vec<TableFile>,
}

struct TableFile {
    writer: SerializedFileWriter<File>,
    /// Its name starts with a dot, so queries pass over it until it is whole.
    staged: TempPath,
    path: PathBuf,
}

impl Parquet {
    pub fn new(folder: &Path, header: &Header, filter: &Filter, label: String) -> Result<Self> {
        let name = format!("{}.parquet", crate::trace_id(header, filter));
        let files = Table::ALL.iter().map(|&table| {
            let folder = folder.join(table.name());
            TableFile::new(table, &folder, &name)
                .with_context(|| format!("cannot write in {}", folder.display()))
        });
        let mut tabulator = Tabulator::new(Table::ALL, header, filter);
        tabulator.label = label;
        Ok(Self { tabulator, files: files.collect::<Result<_>>()? })
    }
}

impl Exporter for Parquet {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        write_all(&mut self.files, self.tabulator.feed(trace, batch, scope))
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Result<()> {
        write_all(&mut self.files, self.tabulator.finish(trace, scope))?;
        for file in &mut self.files {
            file.writer
                .finish()
                .with_context(|| format!("cannot write {}", file.path.display()))?;
        }
        self.files.into_iter().try_for_each(|file| Ok(file.staged.persist(file.path)?))
    }
}

fn write_all(files: &mut [TableFile], batches: Vec<(Table, RecordBatch)>) -> Result<()> {
    batches.into_iter().try_for_each(|(table, rows)| {
        let file = &mut files[table as usize];
        file.write(&rows).with_context(|| format!("cannot write {}", file.path.display()))
    })
}

impl TableFile {
    fn new(table: Table, folder: &Path, name: &str) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let (file, staged) = tempfile::NamedTempFile::new_in(folder)?.into_parts();
        // Dictionaries and deltas make the columns small. Snappy would add little, and Spark cannot
        // load its decoder on a machine that has both glibc and musl.
        let mut properties =
            WriterProperties::builder().set_statistics_enabled(EnabledStatistics::Chunk);
        let mut columns = String::new();
        for field in table.schema().fields() {
            let name = field.name();
            columns += &match field.data_type() {
                DataType::Int64 => format!("optional int64 {name};"),
                _ => format!("optional binary {name} (STRING);"),
            };
            if name.ends_with("_ns") {
                properties = properties
                    .set_column_dictionary_enabled(name.as_str().into(), false)
                    .set_column_encoding(name.as_str().into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema = parse_message_type(&format!("message {} {{ {columns} }}", table.name()))?;
        let writer =
            SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))?;
        Ok(Self { writer, staged, path: folder.join(name) })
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
        let known: Vec<_> =
            texts.values().as_string::<i32>().iter().flatten().map(ByteArray::from).collect();
        let values: Vec<_> = texts.keys_iter().flatten().map(|key| known[key].clone()).collect();
        column.typed::<ByteArrayType>().write_batch(&values, Some(&present), None)?;
    } else {
        let values: Vec<_> = array.as_primitive::<Int64Type>().iter().flatten().collect();
        column.typed::<data_type::Int64Type>().write_batch(&values, Some(&present), None)?;
    }
    Ok(())
}
