// The input is a delimiter, a digit for the width, a digit for the size of a piece, and the text.
#include "tables.h"

using namespace firstfault;

std::vector<std::string> fuzz::seeds() {
  return {",21\"a,\"\"b\"\"\r\nc\",1.5e3\r\n\r\nd,\"inf\"\r\n# remark\nTotal,\n",
          ";321.234,5;(12);4 %\n\u22123;#DIV/0!;NA\n\uff11\uff12;\u20ac5;1e999\n", " 23  1   nan\n 2 \"\"\n"};
}

bool fuzz::test(std::string_view input) {
  const auto delimiter = static_cast<char>(take<std::uint8_t>(input) % 128);
  const std::size_t width = take<std::uint8_t>(input) % 8;
  const std::size_t piece = 1 + take<std::uint8_t>(input) % 8;
  const Table table = read_table([&] { return csv_reader(delimiter, width, 1); }, input, piece);
  for (const Column& column : table.columns) {
    REQUIRE(column.numbers + column.non_finite.count + column.missing.count + column.text.count <= table.rows + 1);
  }
  return table.damage.count == 0;
}
