mod damage;
mod keeping;
mod round_trip;
mod synthetic;
