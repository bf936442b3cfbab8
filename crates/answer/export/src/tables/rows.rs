//! Gathers rows into Arrow record batches. Every column is a 64-bit integer or text, and may be null.

use std::sync::Arc;

use arrow_array::builder::{Int32Builder, Int64Builder};
use arrow_array::{ArrayRef, DictionaryArray, Int32Array, RecordBatch, StringArray};
use arrow_schema::{DataType, SchemaRef};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// The columns that have one value in a whole trace come first.
const CONSTANTS: usize = 2;

enum Column {
    Number(Int64Builder),
    Text { keys: Int32Builder, texts: IndexSet<Box<str>, FxBuildHasher>, last: usize },
}

pub struct Rows {
    schema: SchemaRef,
    columns: Vec<Column>,
    len: usize,
    text_bytes: usize,
}

/// Takes the values of one row, in the order of the columns.
pub struct Row<'a> {
    columns: std::slice::IterMut<'a, Column>,
    text_bytes: &'a mut usize,
}

impl Rows {
    pub fn new(schema: SchemaRef) -> Self {
        let columns = schema.fields()[CONSTANTS..].iter().map(|field| match field.data_type() {
            DataType::Int64 => Column::Number(Int64Builder::new()),
            _ => Column::Text { keys: Int32Builder::new(), texts: IndexSet::default(), last: 0 },
        });
        Self { columns: columns.collect(), schema, len: 0, text_bytes: 0 }
    }

    #[inline]
    pub fn row(&mut self) -> Row<'_> {
        self.len += 1;
        Row { columns: self.columns.iter_mut(), text_bytes: &mut self.text_bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_full(&self) -> bool {
        self.len >= 1 << 16 || self.text_bytes >= 16 << 20
    }

    pub fn take(&mut self, constants: &[String; CONSTANTS]) -> RecordBatch {
        let len = std::mem::take(&mut self.len);
        self.text_bytes = 0;
        let dictionary = |keys, texts: StringArray| -> ArrayRef {
            Arc::new(DictionaryArray::new(keys, Arc::new(texts)))
        };
        let constants = constants.iter().map(|text| {
            let keys = if text.is_empty() {
                Int32Array::new_null(len)
            } else {
                Int32Array::from_value(0, len)
            };
            dictionary(keys, StringArray::from_iter_values([text]))
        });
        let others = self.columns.iter_mut().map(|column| match column {
            Column::Number(numbers) => Arc::new(numbers.finish()),
            Column::Text { keys, texts, .. } => {
                dictionary(keys.finish(), StringArray::from_iter_values(texts.drain(..)))
            }
        });
        RecordBatch::try_new(self.schema.clone(), constants.chain(others).collect())
            .expect("each row has a value for each column")
    }
}

impl Row<'_> {
    #[inline]
    pub fn signed(&mut self, number: Option<i64>) -> &mut Self {
        let Some(Column::Number(numbers)) = self.columns.next() else {
            panic!("not a number column")
        };
        numbers.append_option(number);
        self
    }

    /// Spark has no unsigned numbers.
    #[inline]
    pub fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        self.signed(Some(number.into() as i64))
    }

    /// Empty text is null.
    #[inline]
    pub fn text(&mut self, text: &str) -> &mut Self {
        let Some(Column::Text { keys, texts, last }) = self.columns.next() else {
            panic!("not a text column")
        };
        if text.is_empty() {
            keys.append_null();
            return self;
        }
        if texts.get_index(*last).is_none_or(|previous| **previous != *text) {
            *last = texts.get_index_of(text).unwrap_or_else(|| {
                *self.text_bytes += text.len();
                texts.insert_full(text.into()).0
            });
        }
        keys.append_value(*last as i32);
        self
    }
}
