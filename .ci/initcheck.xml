<?xml version="1.0" encoding="utf-8"?>
<!-- Reads of scratch that may be dirty, whose values do not matter. docs/testing.md explains them. -->
<ComputeSanitizerOutput>
  <record>
    <kind>Initcheck</kind>
    <what><size>8</size></what>
    <where><func>.*(decode|few|mla)_kernel.*</func></where>
  </record>
  <record>
    <kind>Initcheck</kind>
    <what><size>16</size></what>
    <where><func>.*(mla|combine)_kernel.*</func></where>
  </record>
  <record>
    <kind>Initcheck</kind>
    <what><size>4</size></what>
    <where><func>.*mla.*combine_kernel.*</func></where>
  </record>
</ComputeSanitizerOutput>
